#pragma once

#include <optional>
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

class Residual;

/// Real floats that may be rounded to int8 on their way.
struct Int8Piece : Piece {
  /// Null if rounding errors are not carried over to the next call.
  Residual* residual = nullptr;
};

/// Moves bytes between the members of one process set. Knows nothing of names or negotiation.
///
/// Every member makes the same calls in the same order, from one thread at a time. A member is named by
/// its position in the set. A call gives up by throwing, and after that the backend can only be destroyed.
///
/// The parts of an input or an output, one for each member, may differ in size and lie anywhere in memory.
/// Any buffer may be empty, with null data. A member's own part of the input may be the very memory of its
/// own part of the output; nothing else that is written overlaps another buffer.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Every member gets the same bits.
  virtual void allreduce(std::span<const Piece> pieces, const Reduction& reduction) = 0;
  /// A sum that travels as int8 between hosts. Every member gets the same bits. A backend whose members share
  /// a host keeps this default, which is exact.
  virtual void allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction);
  /// Member m gets the reduction of everyone's `in[m]`, which has the same size on all members.
  virtual void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) = 0;
  /// `out[m]` gets member m's `in`.
  virtual void allgather(ConstBytes in, std::span<const Bytes> out) = 0;
  /// `out[m]` gets what member m addressed to this one.
  virtual void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) = 0;
  /// Every member's `out` gets the root's `in`.
  virtual void broadcast(std::span<const Piece> pieces, int root) = 0;

  // Special cases of `alltoall`, in which a backend for many hosts need not have each talk to all others.

  /// `in[m]` has the same size on all members.
  virtual void alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) {
    alltoall(in, out);
  }
  /// Only the parts for the root have data.
  virtual void gather(std::span<const ConstBytes> in, std::span<const Bytes> out, int /*root*/) {
    alltoall(in, out);
  }
  /// Only the parts from the root have data.
  virtual void scatter(std::span<const ConstBytes> in, std::span<const Bytes> out, int /*root*/) {
    alltoall(in, out);
  }
};

/// Makes and rearranges the tensors of one device. On a GPU the work is only queued, in the same order as
/// that of its backends.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual Device device() const = 0;
  /// Uninitialised.
  virtual OwnedTensor allocate(DType dtype, Shape shape, Shape strides) const = 0;
  /// The same, for a row-major tensor that the caller will keep. None if a GPU is full.
  virtual std::optional<OwnedTensor> allocate_result(DType dtype, Shape shape) const {
    return allocate(dtype, std::move(shape), {});
  }
  /// Filled with the value that leaves a reduction unchanged.
  virtual OwnedTensor identity(DType dtype, Shape shape, Combine combine) const = 0;
  /// Between two tensors of one shape and dtype, in any layouts.
  virtual void copy(const Tensor& from, const Tensor& to) const = 0;
  virtual void scale(DType dtype, Piece piece, double factor) const = 0;
};

const Memory& host_memory();

}  // namespace hvd::ops
