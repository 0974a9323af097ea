#pragma once

#include <span>

#include "ops/reduction.h"
#include "ops/tensor.h"

namespace hvd::ops {

/// One tensor of a fused operation. `in` and `out` are the same memory or do not overlap.
struct Piece {
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  size_t size = 0;  ///< In bytes.
};

/// Moves bytes between the members of one process set. Knows nothing of names or negotiation.
///
/// Every member makes the same calls in the same order, from one thread at a time. A member is named by
/// its position in the set. Any buffer may be empty. A call gives up by throwing, and after that the
/// backend can only be destroyed.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Every member gets the same bits.
  virtual void allreduce(std::span<const Piece> pieces, const Reduction& reduction) = 0;
  /// Member m gets the reduction of everyone's `in[m]`.
  virtual void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) = 0;
  /// `out[m]` gets member m's `in`.
  virtual void allgather(ConstBytes in, std::span<const Bytes> out) = 0;
  /// `out[m]` gets what member m addressed to this one.
  virtual void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) = 0;
  /// Every member's `out` gets the root's `in`.
  virtual void broadcast(std::span<const Piece> pieces, int root) = 0;
};

}  // namespace hvd::ops
