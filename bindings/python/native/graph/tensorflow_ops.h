#pragma once

#include <pybind11/pybind11.h>

namespace hvd::python::graph {

void bind_tensorflow(pybind11::module_& module);

}  // namespace hvd::python::graph
