#pragma once

#include <pybind11/pybind11.h>

namespace hvd::python::xla {

/// The custom calls `hvdcpp_collective` and `hvdcpp_check_replicas`, for JAX and for TensorFlow's
/// jit_compile.
void bind_handlers(pybind11::module_& module);

}  // namespace hvd::python::xla
