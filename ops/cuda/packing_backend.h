#pragma once

#include "ops/backend.h"
#include "ops/cuda/gpu.h"

namespace hvd::ops::cuda {

/// Collectives on a GPU's memory. A call queues its work on the GPU's stream and returns.
///
/// One kernel packs the small pieces into a flat buffer, `inner` runs the collective, and one kernel unpacks
/// it. Those two kernels also scale, compress and widen. Large pieces go to `inner` as they are.
///
/// So `inner` is never asked to scale, nor to reduce bools or 16-bit integers. The parts of a gather or a
/// scatter must lie one after another in memory, both for this backend and for `inner`.
std::unique_ptr<Backend> make_packing_backend(SharedGpu gpu, std::unique_ptr<Backend> inner);

}  // namespace hvd::ops::cuda
