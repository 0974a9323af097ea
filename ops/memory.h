#pragma once

#include "ops/backend.h"

namespace hvd::ops {

/// Makes and rearranges the tensors of one device. On a GPU the work is only queued, in the same order as
/// that of its backends.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual Device device() const = 0;
  /// Uninitialised.
  virtual OwnedTensor allocate(DType dtype, Shape shape, Shape strides) const = 0;
  /// Filled with the value that leaves a reduction unchanged.
  virtual OwnedTensor identity(DType dtype, Shape shape, Combine combine) const = 0;
  /// Between two tensors of one shape and dtype, in any layouts.
  virtual void copy(const Tensor& from, const Tensor& to) const = 0;
  virtual void scale(DType dtype, Piece piece, double factor) const = 0;
};

const Memory& host_memory();

}  // namespace hvd::ops
