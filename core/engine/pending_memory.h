#pragma once

#include <map>
#include <tuple>

#include "core/engine/operation.h"
#include "ops/footprint.h"

namespace hvd::core {

/// The memory of the asynchronous operations that the caller has not waited for yet. It finds an operation
/// that overwrites what another one uses, whose result would depend on which of the two runs first.
///
/// Not thread-safe. PendingOperations calls it under its lock.
class PendingMemory {
 public:
  bool empty() const { return read_.entries.empty() && written_.entries.empty(); }

  /// Sets the `warning` and the `skipped` bytes of a new operation that overlaps a listed one.
  void check(Operation& operation) const;
  void add(const Handle& operation);
  /// The caller has waited for this operation, which need not be listed.
  void remove(const Operation& operation);

 private:
  struct Entry {
    ops::Footprint footprint;
    Handle operation;
    const Tensor* tensor;
    /// The value of `waits_` at submission.
    uint64_t waits;
  };

  /// Entries are sorted by the power of two of their size, and then by address. That bounds how far below an
  /// address a search must begin.
  struct Index {
    using Position = std::tuple<int, uintptr_t, const Tensor*>;

    void insert(Entry entry);
    void erase(const Tensor& tensor);
    /// Calls `visit` for the entries that overlap, until it returns false.
    template <class Visit>
    void find(const ops::Footprint& footprint, const Visit& visit) const;

    std::map<Position, Entry> entries;
  };

  void check_output(Operation& operation, size_t index) const;

  Index read_;
  Index written_;
  uint64_t waits_ = 0;
};

}  // namespace hvd::core
