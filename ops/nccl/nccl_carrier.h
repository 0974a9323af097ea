#pragma once

#include "ops/backend.h"
#include "ops/nccl/communicator.h"

namespace hvd::ops::nccl {

/// Carries a packing backend's collectives through `communicator`, which must outlive it. NCCL cannot
/// multiply complex numbers, so their products go to `fallback`.
std::unique_ptr<Backend> make_carrier(Communicator& communicator, std::unique_ptr<Backend> fallback);

}  // namespace hvd::ops::nccl
