#include "ops/cuda/gpu_memory.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "ops/cpu/kernels.h"
#include "ops/cuda/allocation.h"
#include "ops/cuda/convert.h"

namespace hvd::ops::cuda {
namespace {

constexpr size_t kWord = sizeof(uint64_t);

/// Buffers are whole words, so that they can be filled as such.
size_t word_count(const Tensor& tensor) { return (tensor.size_bytes() + kWord - 1) / kWord; }

/// Enough to fill any GPU. The threads loop over the rest.
unsigned blocks_for(int64_t count) {
  return static_cast<unsigned>(std::min<int64_t>((count + kBlockThreads - 1) / kBlockThreads, 4096));
}

}  // namespace

OwnedTensor GpuMemory::allocate(DType dtype, Shape shape, Shape strides) const {
  Tensor view{.dtype = dtype,
              .device = Device::kCuda,
              .gpu = gpu_->index(),
              .shape = std::move(shape),
              .strides = std::move(strides)};
  auto allocation = std::make_shared<Allocation>(gpu_, word_count(view) * kWord);
  view.data = allocation->data();
  return {std::move(view), std::move(allocation)};
}

std::optional<OwnedTensor> GpuMemory::allocate_result(DType dtype, Shape shape) const {
  Tensor view{.dtype = dtype, .device = Device::kCuda, .gpu = gpu_->index(), .shape = std::move(shape)};
  auto allocation = std::make_shared<Allocation>(gpu_, view.size_bytes(), Allocation::Use::kResult);
  view.data = allocation->data();
  if (view.data == nullptr) return std::nullopt;
  return OwnedTensor(std::move(view), std::move(allocation));
}

OwnedTensor GpuMemory::identity(DType dtype, Shape shape, Combine combine) const {
  OwnedTensor tensor = allocate(dtype, std::move(shape), {});
  FillArguments arguments{.to = tensor.view.data, .count = static_cast<int64_t>(word_count(tensor.view))};
  alignas(kWord) std::array<std::byte, sizeof(arguments.pattern)> pattern{};
  cpu::fill_identity(dtype, combine, pattern.data(), pattern.size());
  std::memcpy(arguments.pattern, pattern.data(), pattern.size());
  if (arguments.count > 0) gpu_->launch(blocks_for(arguments.count), arguments);
  return tensor;
}

void GpuMemory::copy(const Tensor& from, const Tensor& to) const {
  if (from.size_bytes() == 0) return;
  const size_t element = size_of(from.dtype);
  const Scalar unit =
      widest_unit(element | reinterpret_cast<uintptr_t>(from.data) | reinterpret_cast<uintptr_t>(to.data));
  const auto unit_size = static_cast<int64_t>(size_of(unit));
  CopyArguments arguments{.from = from.data,
                          .to = to.data,
                          .count = static_cast<int64_t>(from.size_bytes()) / unit_size,
                          .unit = unit};
  // Each axis at least doubles the 64-bit count, so they all fit.
  const auto add_axis = [&](int64_t size, int64_t from_bytes, int64_t to_bytes) {
    if (size > 1)
      arguments.axes[arguments.axis_count++] = {size, from_bytes / unit_size, to_bytes / unit_size};
  };
  add_axis(static_cast<int64_t>(element) / unit_size, unit_size, unit_size);
  const Shape from_steps = byte_strides(from);
  const Shape to_steps = byte_strides(to);
  for (size_t dim = 0; dim < from.shape.size(); ++dim)
    add_axis(from.shape[dim], from_steps[dim], to_steps[dim]);
  // Neighbouring threads write neighbouring memory.
  std::ranges::sort(std::span(arguments.axes, arguments.axis_count), {}, &CopyArguments::Axis::to_step);
  gpu_->launch(blocks_for(arguments.count), arguments);
}

void GpuMemory::scale(DType dtype, Piece piece, double factor) const {
  const Scalar scalar = scalar_of(dtype);
  convert(gpu_, {.from = scalar, .to = scalar, .factor = factor}, piece.in, piece.out,
          piece.size / size_of(scalar));
}

}  // namespace hvd::ops::cuda
