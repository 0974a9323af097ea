#pragma once

#include <pybind11/pybind11.h>

#include "ops/cuda/allocator.h"

/// torch's CUDA allocator, reached through the C interface that torch keeps stable for compiled models. That
/// takes no GIL, so the background thread can use it.
namespace hvd::python {

/// An ops::cuda::Allocator. It gives nothing until Python has called `use_torch_allocator`.
std::optional<std::shared_ptr<void>> allocate_from_torch(size_t size, int gpu, ops::cuda::Stream stream);

/// torch's exception for a full GPU. Null while its allocator is not in use.
PyObject* torch_out_of_memory_error();

void bind_torch_allocator(pybind11::module_& module);

}  // namespace hvd::python
