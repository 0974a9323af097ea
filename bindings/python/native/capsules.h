#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "bindings/python/native/dlpack_abi.h"
#include "ops/tensor.h"

namespace hvd::python {

namespace py = pybind11;

ops::Tensor view_of(const dlpack::Tensor& tensor);
/// For a row-major tensor. The result points to its shape.
dlpack::Tensor describe(ops::Tensor& tensor);

/// A view of a DLPack capsule. It is valid while the capsule lives, which keeps its tensor alive.
ops::Tensor view_capsule(py::handle capsule);
std::vector<ops::Tensor> view_capsules(const py::list& capsules);

/// A DLPack capsule that owns `tensor`.
py::object to_capsule(ops::OwnedTensor tensor);

/// What a capsule from `to_capsule` holds, until a framework adopts it.
const ops::OwnedTensor& exported_by(py::handle capsule);

}  // namespace hvd::python
