#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "ops/tensor.h"

namespace hvd::python {

namespace py = pybind11;

/// Views of a list of DLPack capsules. They are valid while the capsules live, which keep their tensors
/// alive.
std::vector<ops::Tensor> view_capsules(const py::list& capsules);

/// A DLPack capsule that owns `tensor`.
py::object to_capsule(ops::OwnedTensor tensor);

}  // namespace hvd::python
