#pragma once

#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "hvdcpp/torch/detail/hooks.h"

namespace hvd::detail {

/// Finds the gradients that cannot be reduced where they lie, because another tensor needs that memory.
///
/// Autograd hands out slices of one block as the gradients of concatenated parameters, and the same block to
/// both sides of a sum. Applications keep gradients in a flat buffer of their own, and there they must stay.
class Overlaps {
 public:
  /// Looks at the gradients of all optimizers, as they are at this moment.
  explicit Overlaps(const HookTable& table) {
    std::unordered_map<const c10::StorageImpl*, Block> blocks;
    table.for_each_parameter([&](const at::Tensor& parameter) {
      const at::Tensor& grad = parameter.mutable_grad();
      if (!grad.defined() || grad.layout() != at::kStrided || grad.numel() == 0) return;
      Block& block = blocks[grad.storage().unsafeGetStorageImpl()];
      block.users = grad.storage().use_count();
      // Gradients with gaps may interleave, as a buffer's columns do, so only their first byte counts.
      const size_t start = reinterpret_cast<uintptr_t>(grad.const_data_ptr());
      const size_t bytes = grad.is_non_overlapping_and_dense() ? grad.nbytes() : 1;
      block.ranges.emplace_back(start, start + bytes, parameter.unsafeGetTensorImpl());
    });
    for (auto& [storage, block] : blocks) add(block);
  }

  /// For a parameter whose gradient shares its storage with some other tensor.
  bool needs_own_memory(const at::Tensor& parameter) const {
    const Key key = parameter.unsafeGetTensorImpl();
    const at::Tensor& grad = parameter.mutable_grad();
    if (overlapping_.contains(key)) return true;
    if (grad.is_view()) return false;
    if (grad.storage().nbytes() == grad.nbytes()) return true;
    // Autograd has just made it, so the other tensor may be the gradient of a parameter that stays local.
    return grad._version() == 0 && !among_themselves_.contains(key);
  }

 private:
  using Key = const c10::TensorImpl*;

  struct Block {
    size_t users = 0;
    std::vector<std::tuple<size_t, size_t, Key>> ranges{};
  };

  void add(Block& block) {
    std::sort(block.ranges.begin(), block.ranges.end());
    size_t reach = 0;
    Key furthest = nullptr;
    for (const auto& [start, end, key] : block.ranges) {
      if (block.users <= block.ranges.size()) among_themselves_.insert(key);
      if (start < reach) overlapping_.insert({key, furthest});
      if (end > reach) std::tie(reach, furthest) = std::pair(end, key);
    }
  }

  std::unordered_set<Key> overlapping_;
  /// The parameters whose block holds these gradients and nothing else.
  std::unordered_set<Key> among_themselves_;
};

}  // namespace hvd::detail
