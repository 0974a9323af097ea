#include "ops/backend.h"

#include <vector>

#include "ops/residual.h"

namespace hvd::ops {

void Backend::allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) {
  for (const Int8Piece& piece : pieces) {
    // One from a checkpoint would otherwise be saved again and again, ever more out of date.
    if (piece.residual != nullptr) piece.residual->clear();
  }
  allreduce(std::vector<Piece>(pieces.begin(), pieces.end()), reduction);
}

}  // namespace hvd::ops
