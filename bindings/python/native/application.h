#pragma once

#include <pybind11/pybind11.h>

#include "core/options.h"

namespace hvd::python {

/// Gives `options` the callbacks by which the runtime asks about the Python program.
void describe_application(core::Options& options);

/// Adds the functions by which an adapter registers what only its framework knows. They work at any time,
/// since an adapter may be imported after init().
void bind_application(pybind11::module_& module);

}  // namespace hvd::python
