#pragma once

#include "ops/backend.h"
#include "ops/cuda/gpu.h"

/// The backends that a packing backend uses where NCCL is not available, or not needed.
namespace hvd::ops::cuda {

/// For a process set with one member.
std::unique_ptr<Backend> make_copy_backend(SharedGpu gpu);

/// Copies to host memory, runs `host` there and copies back, so every call blocks. `host` must outlive it.
std::unique_ptr<Backend> make_staging_backend(SharedGpu gpu, Backend& host, Check check);

}  // namespace hvd::ops::cuda
