#pragma once

#include "ops/backend.h"
#include "ops/cuda/gpu.h"

/// What carries a packing backend's collectives where NCCL does not.
namespace hvd::ops::cuda {

/// For a process set with one member.
std::unique_ptr<Backend> make_solo_carrier(SharedGpu gpu);

/// Copies to host memory, runs `host` there and copies back, so every call blocks. `host` must outlive it.
std::unique_ptr<Backend> make_host_carrier(SharedGpu gpu, Backend& host, Check check);

}  // namespace hvd::ops::cuda
