#pragma once

#include <atomic>
#include <mutex>
#include <span>

#include "ops/base/buffer.h"

namespace hvd::ops {

/// What rounding to int8 has left out of one tensor's all-reduces on this rank, and the next one makes up
/// for. It is in the units of the result, and in the order in which the tensor's elements travel.
///
/// It starts empty, which stands for zeros, so a rank that never rounds spends no memory on it. Thread-safe,
/// but a copy that is taken during an all-reduce has only part of that all-reduce's changes.
class Residual {
 public:
  /// For a backend: the `count` values, to be changed in place. They are zero if it held another number.
  float* values(size_t count);
  /// Returns false, and leaves `out` alone, unless it holds that many values.
  bool copy_to(std::span<float> out) const;
  void assign(std::span<const float> given);
  void clear();

  /// The result has an infinity or a NaN.
  void note_overflow() { has_overflowed_ = true; }
  /// Whether that was noted since the last call.
  bool take_overflow() { return has_overflowed_.exchange(false); }

 private:
  float* resize(size_t count);

  mutable std::mutex mutex_;
  Buffer memory_;
  size_t count_ = 0;
  std::atomic<bool> has_overflowed_ = false;
};

}  // namespace hvd::ops
