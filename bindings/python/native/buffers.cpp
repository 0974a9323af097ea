#include "bindings/python/native/buffers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>

#include "ops/base/error.h"

namespace hvd::python {
namespace {

struct Format {
  ops::DType dtype;
  /// As the `struct` module spells it.
  std::string_view code;
};

// A code such as "l" has several sizes, so a buffer's dtype follows from its code and its item size together.
// A result gets the first code of its dtype.
constexpr auto kFormats = std::to_array<Format>({
    {ops::DType::kFloat32, "f"},    {ops::DType::kFloat64, "d"},     {ops::DType::kFloat16, "e"},
    {ops::DType::kInt64, "l"},      {ops::DType::kInt64, "q"},       {ops::DType::kInt64, "n"},
    {ops::DType::kUInt64, "L"},     {ops::DType::kUInt64, "Q"},      {ops::DType::kUInt64, "N"},
    {ops::DType::kInt32, "i"},      {ops::DType::kInt32, "l"},       {ops::DType::kUInt32, "I"},
    {ops::DType::kUInt32, "L"},     {ops::DType::kInt16, "h"},       {ops::DType::kUInt16, "H"},
    {ops::DType::kInt8, "b"},       {ops::DType::kUInt8, "B"},       {ops::DType::kBool, "?"},
    {ops::DType::kComplex64, "Zf"}, {ops::DType::kComplex128, "Zd"},
});
static_assert(sizeof(long) == sizeof(int64_t), "a result of int64 is described as \"l\"");

ops::DType dtype_of_format(std::string_view format, size_t item_size) {
  const std::string_view code = format.substr(std::min(format.find_first_not_of("@=<>!"), format.size()));
  for (const Format& known : kFormats) {
    if (known.code == code && size_of(known.dtype) == item_size) return known.dtype;
  }
  fail(ops::ErrorCode::kInvalidArgument, "hvdcpp cannot send a buffer of the format '", format,
       "'. Pass one of integers, floats, complex numbers or booleans.");
}

bool is_byte_swapped(std::string_view format) {
  if (std::endian::native == std::endian::big) return format.starts_with('<');
  return format.starts_with('>') || format.starts_with('!');
}

py::buffer_info describe_result(const ops::OwnedTensor& owned) {
  const ops::Tensor& view = owned.view;
  const auto* format = std::ranges::find(kFormats, view.dtype, &Format::dtype);
  return {view.data,
          static_cast<py::ssize_t>(size_of(view.dtype)),
          std::string(format->code),
          std::ssize(view.shape),
          view.shape,
          ops::byte_strides(view)};
}

}  // namespace

std::optional<ops::Tensor> view_buffer(const Py_buffer& buffer) {
  const ops::DType dtype = dtype_of_format(buffer.format, static_cast<size_t>(buffer.itemsize));
  ops::Tensor tensor{.data = static_cast<std::byte*>(buffer.buf),
                     .dtype = dtype,
                     .shape = {buffer.shape, buffer.shape + buffer.ndim}};
  if (is_byte_swapped(buffer.format)) return std::nullopt;
  if (buffer.len == 0) return tensor;
  const bool is_aligned = reinterpret_cast<uintptr_t>(buffer.buf) % size_of(real_part(dtype)) == 0;
  if (!is_aligned || buffer.suboffsets != nullptr) return std::nullopt;
  ops::Shape strides(tensor.shape.size());
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (tensor.shape[dim] > 1 && buffer.strides[dim] % buffer.itemsize != 0) return std::nullopt;
    strides[dim] = buffer.strides[dim] / buffer.itemsize;
  }
  tensor.strides = ops::canonical_strides(tensor.shape, strides);
  return tensor;
}

py::object to_memoryview(ops::OwnedTensor tensor) { return py::memoryview(py::cast(std::move(tensor))); }

void bind_buffers(py::module_& module) {
  py::class_<ops::OwnedTensor>(module, "Memory", py::buffer_protocol()).def_buffer(describe_result);
}

}  // namespace hvd::python
