#pragma once

#include "ops/backend.h"
#include "ops/mpi/pipeline.h"

/// For reductions in several stages whose partial results do not fit the tensor's dtype. They travel in the
/// wider one of `cpu::TreeReduction`, and are rounded once at the end.
namespace hvd::ops::mpi {

/// A narrow integer's average would otherwise be wrong. A 16-bit float would only be rounded once more in
/// each stage, which is accepted where it saves time.
constexpr bool should_widen(const Reduction& reduction, size_t size) {
  return !can_reduce_in_stages(reduction) && (is_integer(reduction.dtype) || size <= kFewBytes);
}

/// These call the same method of `backend`, with a reduction that it can do in stages.
void allreduce_widened(Backend& backend, std::span<const Piece> pieces, const Reduction& reduction);
void reducescatter_widened(Backend& backend, std::span<const ConstBytes> in, Bytes out,
                           const Reduction& reduction);

}  // namespace hvd::ops::mpi
