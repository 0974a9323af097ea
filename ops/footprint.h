#pragma once

#include <cstdint>
#include <vector>

#include "ops/tensor.h"

namespace hvd::ops {

/// The addresses that a tensor covers.
struct Footprint {
  /// All of the tensor lies in runs of `length` bytes that start a multiple of `period` after `begin`.
  struct Runs {
    uintptr_t period = 0;
    uintptr_t length = 0;
  };

  explicit Footprint(const Tensor& tensor);

  uintptr_t size() const { return end - begin; }

  Device device;
  uintptr_t begin;
  /// The same as `begin` for an empty tensor.
  uintptr_t end;
  /// One for each dimension that leaves gaps.
  std::vector<Runs> runs;
};

/// Never false for tensors that share a byte. It tells apart views that interleave, such as the columns of a
/// matrix, unless their strides are unrelated.
bool may_overlap(const Footprint& a, const Footprint& b);

}  // namespace hvd::ops
