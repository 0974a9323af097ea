#include "bindings/python/native/direct_access.h"

namespace hvd::python {

DirectAccess::DirectAccess(py::handle description) {
  if (description.is_none()) return;
  const auto item = [&](Py_ssize_t index) { return PyTuple_GetItem(description.ptr(), index); };
  api_ = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(item(1), "dlpack_exchange_api"));
  if (api_ == nullptr) throw py::error_already_set();
  if (api_->version.major != dlpack::kVersion.major || api_->view_object == nullptr) return;
  type_ = item(0);
  needs_export_ = item(2);
}

std::optional<ops::Tensor> DirectAccess::view(py::handle array) const {
  if (!py::type::handle_of(array).is(type_)) return std::nullopt;
  const auto needs_export =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(needs_export_.ptr(), array.ptr()));
  if (!needs_export) throw py::error_already_set();
  if (needs_export.ptr() != Py_False) return std::nullopt;
  dlpack::Tensor tensor{};
  if (api_->view_object(array.ptr(), &tensor) != 0) {
    PyErr_Clear();  // The adapter's `export` has the better words for it.
    return std::nullopt;
  }
  const bool is_real =
      tensor.code <= dlpack::kFloat || tensor.code == dlpack::kBfloat || tensor.code == dlpack::kBool;
  if (!is_real || tensor.bits < 8 || tensor.device_type != dlpack::kCpu || tensor.data == nullptr)
    return std::nullopt;
  return view_of(tensor);
}

py::object DirectAccess::adopt(ops::OwnedTensor tensor) const {
  struct Result {
    ops::OwnedTensor owned;
    dlpack::VersionedTensor managed{};
  };
  auto* result = new Result{std::move(tensor)};
  result->managed = {
      .version = dlpack::kVersion,
      .context = result,
      .deleter = [](dlpack::VersionedTensor* self) { delete static_cast<Result*>(self->context); },
      .tensor = describe(result->owned.view)};
  void* array = nullptr;
  if (api_->make_object(&result->managed, &array) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(array));
}

}  // namespace hvd::python
