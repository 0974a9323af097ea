#pragma once

#include <utility>
#include <vector>

#include "core/negotiation/request.h"
#include "ops/backend.h"

namespace hvd::core {

/// Contiguous temporary tensors. They replace a tensor whose layout differs from the one that the ranks
/// agreed on, and the tensors that a rank in join() does not have.
class Scratch {
 public:
  explicit Scratch(const ops::Memory& memory) : memory_(memory) {}

  const Tensor& allocate(DType dtype, const Shape& shape, const Shape& strides = {}) {
    return tensors_.emplace_back(memory_.allocate(dtype, shape, strides)).view;
  }

  /// The elements of `tensor` in the order of `strides`.
  std::byte* readable(const Tensor& tensor, const Shape& strides = {}) {
    return tensor.strides == strides ? tensor.data : copy(tensor, strides);
  }

  std::byte* copy(const Tensor& tensor, const Shape& strides) {
    const Tensor& flat = allocate(tensor.dtype, tensor.shape, strides);
    memory_.copy(tensor, flat);
    return flat.data;
  }

  /// Memory in the order of `strides` that `write_back` copies into `tensor`.
  std::byte* writable(const Tensor& tensor, const Shape& strides = {}) {
    if (tensor.strides == strides) return tensor.data;
    outputs_.emplace_back(tensors_.size(), &tensor);
    return allocate(tensor.dtype, tensor.shape, strides).data;
  }

  ops::Piece identity(const TensorSpec& spec, ops::Combine combine) {
    const Tensor& flat = tensors_.emplace_back(memory_.identity(spec.dtype, spec.shape, combine)).view;
    return {flat.data, flat.data, flat.size_bytes()};
  }

  void write_back() const {
    for (const auto& [index, tensor] : outputs_) memory_.copy(tensors_[index].view, *tensor);
  }

 private:
  const ops::Memory& memory_;
  std::vector<ops::OwnedTensor> tensors_;
  std::vector<std::pair<size_t, const Tensor*>> outputs_;
};

}  // namespace hvd::core
