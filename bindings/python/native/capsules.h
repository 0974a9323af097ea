#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "ops/tensor.h"

namespace hvd::python {

namespace py = pybind11;

/// A view of a DLPack capsule. It is valid while the capsule lives, which keeps its tensor alive.
ops::Tensor view_capsule(py::handle capsule);
std::vector<ops::Tensor> view_capsules(const py::list& capsules);

/// A DLPack capsule that owns `tensor`.
py::object to_capsule(ops::OwnedTensor tensor);

}  // namespace hvd::python
