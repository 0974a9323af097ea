#include "ops/tensor.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "ops/base/error.h"
#include "ops/cpu/copy.h"

namespace hvd::ops {
namespace {

struct Axis {
  int64_t size;
  int64_t from_step;
  int64_t to_step;
};

template <size_t kSize>
void copy_row(const std::byte* from, std::byte* to, Axis axis) {
  for (int64_t i = 0; i < axis.size; ++i) {
    std::memcpy(to + i * axis.to_step, from + i * axis.from_step, kSize);
  }
}

void copy_axes(const std::byte* from, std::byte* to, std::span<const Axis> axes, size_t block) {
  if (axes.empty()) return cpu::copy(from, to, block);
  const Axis outer = axes.front();
  if (axes.size() == 1) {
    switch (block) {
      case 1: return copy_row<1>(from, to, outer);
      case 2: return copy_row<2>(from, to, outer);
      case 4: return copy_row<4>(from, to, outer);
      case 8: return copy_row<8>(from, to, outer);
      default: break;
    }
  }
  for (int64_t i = 0; i < outer.size; ++i) {
    copy_axes(from + i * outer.from_step, to + i * outer.to_step, axes.subspan(1), block);
  }
}

}  // namespace

int64_t element_count(std::span<const int64_t> shape) {
  // Unsigned, since the sizes of an empty tensor, or of a damaged message, may overflow on the way.
  const auto times = [](uint64_t count, int64_t size) { return count * static_cast<uint64_t>(size); };
  return static_cast<int64_t>(std::accumulate(shape.begin(), shape.end(), uint64_t{1}, times));
}

Shape canonical_strides(std::span<const int64_t> shape, std::span<const int64_t> strides) {
  bool row_major = true;
  int64_t expected = 1;
  for (size_t dim = strides.size(); dim-- > 0; expected *= shape[dim]) {
    row_major = row_major && (shape[dim] == 1 || strides[dim] == expected);
  }
  if (row_major || expected == 0) return {};
  Shape canonical(strides.begin(), strides.end());
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) canonical[dim] = 0;
  }
  return canonical;
}

Shape byte_strides(const Tensor& tensor) {
  Shape strides(tensor.shape.size());
  int64_t row_major = 1;
  for (size_t dim = strides.size(); dim-- > 0; row_major *= tensor.shape[dim]) {
    const int64_t stride = tensor.strides.empty() ? row_major : tensor.strides[dim];
    strides[dim] = stride * static_cast<int64_t>(size_of(tensor.dtype));
  }
  return strides;
}

bool is_dense(const Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> stride_and_size;
  for (size_t dim = 0; dim < tensor.strides.size(); ++dim) {
    if (tensor.shape[dim] != 1) stride_and_size.emplace_back(tensor.strides[dim], tensor.shape[dim]);
  }
  std::sort(stride_and_size.begin(), stride_and_size.end());
  int64_t expected = 1;
  for (const auto& [stride, size] : stride_and_size) {
    if (stride != expected) return false;
    expected *= size;
  }
  return true;
}

void copy(const Tensor& from, const Tensor& to) {
  if (element_count(from.shape) == 0) return;
  const Shape from_steps = byte_strides(from);
  const Shape to_steps = byte_strides(to);
  std::vector<Axis> axes;
  for (size_t dim = 0; dim < from.shape.size(); ++dim) {
    if (from.shape[dim] != 1) axes.push_back({from.shape[dim], from_steps[dim], to_steps[dim]});
  }
  // Write in memory order, and move trailing axes that are packed on both sides as one block.
  std::sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) { return a.to_step > b.to_step; });
  auto block = static_cast<int64_t>(size_of(from.dtype));
  for (; !axes.empty() && axes.back().from_step == block && axes.back().to_step == block; axes.pop_back()) {
    block *= axes.back().size;
  }
  copy_axes(from.data, to.data, axes, static_cast<size_t>(block));
}

OwnedTensor::OwnedTensor(DType dtype, Shape shape, Shape strides)
    : view{.dtype = dtype, .shape = std::move(shape), .strides = std::move(strides)},
      memory(view.size_bytes()) {
  view.data = memory.data();
}

}  // namespace hvd::ops
