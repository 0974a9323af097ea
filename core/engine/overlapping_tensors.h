#pragma once

#include <map>

#include "core/engine/executor.h"

namespace hvd::core {

/// Copies of those tensors of an all-reduce or a broadcast that share memory with another one.
///
/// A backend writes its first results before it has read its last inputs. With the copies in their place,
/// every input is read as it was at the start, so memory that comes twice is still reduced once. The other
/// ranks need not know, so their tensors may overlap in another way.
class OverlappingTensors {
 public:
  explicit OverlappingTensors(const ops::Memory& memory) : memory_(memory) {}

  /// Finds and copies them, among the tensors on the memory's device.
  void copy_from(std::span<const Task> tasks) {
    const Operation* first = tasks[0].operation;
    const bool is_alone = tasks.size() == 1 && (first == nullptr || first->inputs.size() == 1);
    if (!is_alone || (first != nullptr && !first->skipped.empty())) search(tasks);
  }

  /// The flat memory that is both the input and the output in place of this input; null if it has no copy.
  std::byte* copy_of(const Tensor& input) const {
    const auto found = copies_.find(&input);
    return found == copies_.end() ? nullptr : found->second.flat.view.data;
  }

  /// Stores the results. On the CPU, an operation gets a warning if another result has overwritten its own.
  void write_back() const {
    if (!copies_.empty()) store_all();
  }

 private:
  struct Copy {
    Operation* operation;
    size_t index;
    ops::OwnedTensor flat;
  };

  void search(std::span<const Task> tasks);
  void add(const Task& task, size_t index);
  void store_all() const;
  void store(const Copy& copy) const;

  const ops::Memory& memory_;
  std::map<const Tensor*, Copy> copies_;
  /// The same, in the order of the tasks and their tensors.
  std::vector<const Copy*> in_order_;
};

}  // namespace hvd::core
