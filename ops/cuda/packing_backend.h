#pragma once

#include "ops/backend.h"
#include "ops/cuda/gpu.h"

namespace hvd::ops::cuda {

/// Collectives on a GPU's memory. A call queues its work on the GPU's stream and returns.
///
/// One kernel packs the small pieces into a flat buffer, `carrier` runs the collective, and one kernel
/// unpacks it. Those two also scale, compress and widen. Large pieces go to the carrier as they are.
///
/// The carrier is thus never asked to scale, nor to reduce bools or 16-bit integers. The parts that it gets
/// for a gather or a scatter lie one after another, as they must here.
std::unique_ptr<Backend> make_packing_backend(SharedGpu gpu, std::unique_ptr<Backend> carrier);

}  // namespace hvd::ops::cuda
