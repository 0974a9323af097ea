#pragma once

#include "ops/backend.h"
#include "ops/cuda/gpu.h"

namespace hvd::ops::cuda {

/// Collectives on a GPU's memory. A call queues its work on the GPU's stream and returns.
///
/// One kernel packs the small pieces into a flat buffer, `inner` runs the collective, and one kernel unpacks
/// it. Those two kernels also scale, compress and widen. Large pieces go to `inner` as they are.
///
/// So `inner` is never asked to do arithmetic on bools or 16-bit integers. It scales only sums of 64-bit
/// integers, and divides only those and float32, always by the number of members. If the parts of an
/// allgather or a reducescatter all have one size, `inner` gets them one after another in memory.
std::unique_ptr<Backend> make_packing_backend(SharedGpu gpu, std::unique_ptr<Backend> inner);

}  // namespace hvd::ops::cuda
