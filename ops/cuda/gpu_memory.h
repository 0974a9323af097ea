#pragma once

#include "ops/backend.h"
#include "ops/cuda/gpu.h"

namespace hvd::ops::cuda {

class GpuMemory final : public Memory {
 public:
  explicit GpuMemory(SharedGpu gpu) : gpu_(std::move(gpu)) {}

  Device device() const override { return Device::kCuda; }
  OwnedTensor allocate(DType dtype, Shape shape, Shape strides) const override;
  std::optional<OwnedTensor> allocate_result(DType dtype, Shape shape) const override;
  OwnedTensor identity(DType dtype, Shape shape, Combine combine) const override;
  void copy(const Tensor& from, const Tensor& to) const override;
  void scale(DType dtype, Piece piece, double factor) const override;

 private:
  SharedGpu gpu_;
};

}  // namespace hvd::ops::cuda
