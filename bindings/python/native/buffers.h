#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "ops/tensor.h"

/// Python's buffer protocol, through which NumPy arrays and bytes reach the runtime.
namespace hvd::python {

namespace py = pybind11;

/// A view of `buffer`, or none if the runtime cannot address its elements: they are misaligned, in the
/// other byte order, or not a whole number of elements apart. Throws if they are not numbers.
std::optional<ops::Tensor> view_buffer(const Py_buffer& buffer);

/// A writable memoryview that owns `tensor`, which is in host memory and row-major.
py::object to_memoryview(ops::OwnedTensor tensor);

void bind_buffers(py::module_& module);

}  // namespace hvd::python
