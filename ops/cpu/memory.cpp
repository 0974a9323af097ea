#include "ops/backend.h"

#include "ops/cpu/kernels.h"

namespace hvd::ops {
namespace {

class HostMemory final : public Memory {
 public:
  Device device() const override { return Device::kCpu; }

  OwnedTensor allocate(DType dtype, Shape shape, Shape strides) const override {
    return {dtype, std::move(shape), std::move(strides)};
  }

  OwnedTensor identity(DType dtype, Shape shape, Combine combine) const override {
    OwnedTensor tensor(dtype, std::move(shape));
    cpu::fill_identity(dtype, combine, tensor.view.data, tensor.view.size_bytes());
    return tensor;
  }

  void copy(const Tensor& from, const Tensor& to) const override { ops::copy(from, to); }

  void scale(DType dtype, Piece piece, double factor) const override {
    cpu::scale(dtype, piece.in, piece.out, piece.size, factor);
  }
};

}  // namespace

const Memory& host_memory() {
  static const auto* const kMemory = new HostMemory;  // Never destroyed: a coordinator may outlive main().
  return *kMemory;
}

}  // namespace hvd::ops
