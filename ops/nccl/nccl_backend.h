#pragma once

#include "ops/backend.h"
#include "ops/nccl/communicator.h"

namespace hvd::ops::nccl {

/// Runs a packing backend's collectives on `communicator`, which must outlive it. The reductions that NCCL
/// lacks, such as bitwise ops and products of complex numbers, go to `fallback`.
std::unique_ptr<Backend> make_backend(Communicator& communicator, std::unique_ptr<Backend> fallback);

}  // namespace hvd::ops::nccl
