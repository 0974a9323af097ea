#include "bindings/python/native/capsules.h"

#include <array>
#include <memory>

#include "ops/base/error.h"

namespace hvd::python {
namespace {

using ops::DType;
using ops::ErrorCode;

constexpr const char* kCapsuleName = "dltensor";

dlpack::TypeCode code_of(DType dtype) {
  if (dtype == DType::kBool) return dlpack::kBool;
  if (dtype == DType::kBFloat16) return dlpack::kBfloat;
  if (dtype <= DType::kUInt64) return dlpack::kUInt;
  if (is_integer(dtype)) return dlpack::kInt;
  return is_complex(dtype) ? dlpack::kComplex : dlpack::kFloat;
}

DType dtype_of(const dlpack::Tensor& tensor) {
  for (size_t index = 0; index < ops::kDTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (size_of(dtype) * 8 == tensor.bits && code_of(dtype) == tensor.code && tensor.lanes == 1) return dtype;
  }
  fail(ErrorCode::kInvalidArgument, "this ", tensor.bits,
       "-bit dtype cannot be reduced. Cast it to a wider one.");
}

ops::Device device_of(const dlpack::Tensor& tensor) {
  if (tensor.device_type == dlpack::kCpu || tensor.device_type == dlpack::kCudaHost) return ops::Device::kCpu;
  if (tensor.device_type == dlpack::kCuda) return ops::Device::kCuda;
  fail(ErrorCode::kInvalidArgument,
       "this tensor's device is not supported. Move it to the CPU or to a CUDA device.");
}

struct Export {
  ops::OwnedTensor owned;
  dlpack::ManagedTensor managed{};
};

/// A framework that adopts a capsule renames it, and then calls the deleter itself.
void delete_if_unused(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kCapsuleName) == 0) return;
  auto* managed = static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  managed->deleter(managed);
}

}  // namespace

ops::Tensor view_of(const dlpack::Tensor& tensor) {
  const std::span<const int64_t> shape(tensor.shape, tensor.ndim);
  if (tensor.data == nullptr && ops::element_count(shape) > 0) {
    fail(ErrorCode::kInvalidArgument,
         "this tensor has no memory of its own. Pass a plain, materialised tensor.");
  }
  return {.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          .dtype = dtype_of(tensor),
          .device = device_of(tensor),
          .gpu = tensor.device_id,
          .shape = {shape.begin(), shape.end()},
          .strides =
              ops::canonical_strides(shape, {tensor.strides, tensor.strides != nullptr ? shape.size() : 0})};
}

dlpack::Tensor describe(ops::Tensor& tensor) {
  return {.data = tensor.data,
          .device_type = tensor.device == ops::Device::kCuda ? dlpack::kCuda : dlpack::kCpu,
          .device_id = tensor.gpu,
          .ndim = static_cast<int32_t>(tensor.shape.size()),
          .code = code_of(tensor.dtype),
          .bits = static_cast<uint8_t>(size_of(tensor.dtype) * 8),
          .lanes = 1,
          .shape = tensor.shape.data()};
}

ops::Tensor view_capsule(py::handle capsule) {
  const auto* managed =
      static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  if (managed == nullptr) throw py::error_already_set();
  return view_of(managed->tensor);
}

std::vector<ops::Tensor> view_capsules(const py::list& capsules) {
  std::vector<ops::Tensor> tensors;
  tensors.reserve(capsules.size());
  for (const py::handle capsule : capsules) tensors.push_back(view_capsule(capsule));
  return tensors;
}

py::object to_capsule(ops::OwnedTensor tensor) {
  auto* result = new Export{std::move(tensor)};
  result->managed = {
      .tensor = describe(result->owned.view), .context = result, .deleter = [](dlpack::ManagedTensor* self) {
        delete static_cast<Export*>(self->context);
      }};
  return py::capsule(&result->managed, kCapsuleName, delete_if_unused);
}

const ops::OwnedTensor& exported_by(py::handle capsule) {
  const bool is_ours = PyCapsule_IsValid(capsule.ptr(), kCapsuleName) != 0 &&
                       PyCapsule_GetDestructor(capsule.ptr()) == delete_if_unused;
  if (!is_ours) throw py::type_error("this is not an unused capsule of the runtime's");
  auto* managed = static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  return static_cast<const Export*>(managed->context)->owned;
}

}  // namespace hvd::python
