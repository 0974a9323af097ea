#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/base/buffer.h"
#include "ops/dtype.h"

namespace hvd::ops {

namespace cuda {
class Allocation;
}

using Shape = std::vector<int64_t>;
using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

enum class Device : uint8_t { kCpu, kCuda };

constexpr std::string_view name_of(Device device) { return device == Device::kCpu ? "CPU" : "CUDA"; }

int64_t element_count(std::span<const int64_t> shape);

/// A view of memory that someone else owns.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device = Device::kCpu;
  /// Which GPU a CUDA tensor is on.
  int gpu = 0;
  Shape shape;
  /// In elements, as `canonical_strides` gives them: empty for row-major.
  Shape strides;

  size_t size_bytes() const { return static_cast<size_t>(element_count(shape)) * size_of(dtype); }
};

/// The one spelling of a layout: empty for row-major, and 0 for a dimension of size 1.
Shape canonical_strides(std::span<const int64_t> shape, std::span<const int64_t> strides);

/// How many bytes apart neighbours are, in each dimension.
Shape byte_strides(const Tensor& tensor);

/// Whether the elements fill one block of memory, in any order of dimensions.
bool is_dense(const Tensor& tensor);

/// Copies between two CPU tensors of one shape and dtype, in any layouts.
void copy(const Tensor& from, const Tensor& to);

/// A tensor together with its memory.
struct OwnedTensor {
  OwnedTensor(DType dtype, Shape shape, Shape strides = {});
  OwnedTensor(Tensor view, std::shared_ptr<cuda::Allocation> device_memory)
      : view(std::move(view)), device_memory(std::move(device_memory)) {}

  Tensor view;
  Buffer memory;
  std::shared_ptr<cuda::Allocation> device_memory;
};

}  // namespace hvd::ops
