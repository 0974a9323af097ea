#pragma once

#include <bit>
#include <complex>
#include <functional>
#include <memory>
#include <numeric>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "hvdcpp/errors.h"
#include "hvdcpp/types.h"

namespace hvd {

/// The C++ types that have a DType. For 16-bit floats, give a view the dtype by name.
template <class T, class Plain = std::remove_const_t<T>>
concept Element = (std::is_integral_v<Plain> && sizeof(Plain) <= 8) || std::is_same_v<Plain, std::byte> ||
                  std::is_same_v<Plain, float> || std::is_same_v<Plain, double> ||
                  std::is_same_v<Plain, std::complex<float>> || std::is_same_v<Plain, std::complex<double>>;

template <Element T>
constexpr DType dtype_of() {
  using Plain = std::remove_const_t<T>;
  if (std::is_same_v<Plain, bool>) return DType::kBool;
  if (std::is_same_v<Plain, float>) return DType::kFloat32;
  if (std::is_same_v<Plain, double>) return DType::kFloat64;
  if (std::is_same_v<Plain, std::complex<float>>) return DType::kComplex64;
  if (std::is_same_v<Plain, std::complex<double>>) return DType::kComplex128;
  const DType narrowest = std::is_signed_v<Plain> ? DType::kInt8 : DType::kUInt8;
  return static_cast<DType>(static_cast<int>(narrowest) + std::countr_zero(sizeof(Plain)));
}

using Shape = std::vector<int64_t>;

/// Describes memory that someone else owns. Use it as `TensorView`, or `ConstTensorView` for what is only
/// read.
template <class Void>
class BasicTensorView {
 public:
  /// One dimension, over a std::span, a std::vector or an array. A temporary container is refused.
  template <std::ranges::contiguous_range Range,
            class T = std::remove_reference_t<std::ranges::range_reference_t<Range>>>
  requires std::ranges::borrowed_range<Range> && Element<T> && std::is_convertible_v<T*, Void*>
  BasicTensorView(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload): a view is no range.
      : BasicTensorView(std::ranges::data(range), {static_cast<int64_t>(std::ranges::size(range))}) {}

  /// `strides` count elements; with none, the tensor is row-major. An empty shape is a scalar.
  template <Element T>
  requires std::is_convertible_v<T*, Void*>
  explicit BasicTensorView(T* data, Shape shape, Shape strides = {}, Device device = {})
      : BasicTensorView(data, dtype_of<T>(), std::move(shape), std::move(strides), device) {}

  explicit BasicTensorView(Void* data, DType dtype, Shape shape, Shape strides = {}, Device device = {})
      : data_(data), dtype_(dtype), device_(device), shape_(std::move(shape)), strides_(std::move(strides)) {}

  template <class Other>
  requires(std::is_const_v<Void> && !std::is_const_v<Other>)
      BasicTensorView(const BasicTensorView<Other>& view)
      : BasicTensorView(view.data(), view.dtype(), view.shape(), view.strides(), view.device()) {}

  Void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }

 private:
  Void* data_;
  DType dtype_;
  Device device_;
  Shape shape_;
  Shape strides_;
};

using TensorView = BasicTensorView<void>;
using ConstTensorView = BasicTensorView<const void>;

/// A row-major tensor that a collective has made, on its input's device. Copies share the memory, which may
/// outlive the runtime. On a GPU, it is ready on the stream that was current in the wait. It is freed on that
/// stream too or, if it is from `Options::allocate_on_gpu`, on the one that was current in the call.
class Tensor : public TensorView {
 public:
  Tensor(TensorView view, std::shared_ptr<void> owner)
      : TensorView(std::move(view)), owner_(std::move(owner)) {}

  /// What keeps the memory alive. With `Options::allocate_on_gpu`, it is the pointer that that has returned.
  const std::shared_ptr<void>& owner() const { return owner_; }

  /// The number of elements.
  size_t size() const {
    return static_cast<size_t>(
        std::accumulate(shape().begin(), shape().end(), int64_t{1}, std::multiplies()));
  }

  /// Throws unless `T` is the dtype and the tensor is in host memory.
  template <Element T>
  std::span<T> span() const& {
    if (dtype_of<T>() != dtype()) {
      throw InvalidArgumentError("this tensor has another dtype. Read it as the type that was sent.");
    }
    if (device().is_cuda()) throw InvalidArgumentError("this tensor is on a GPU. Copy it from data().");
    return {static_cast<T*>(data()), size()};
  }

  /// The span would dangle. Keep the tensor in a variable, or use `to_vector`.
  template <Element T>
  std::span<T> span() const&& = delete;

  template <Element T>
  std::vector<T> to_vector() const {
    const std::span<T> elements = span<T>();
    return {elements.begin(), elements.end()};
  }

 private:
  std::shared_ptr<void> owner_;
};

}  // namespace hvd
