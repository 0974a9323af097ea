#pragma once

#include <vector>

#include "ops/mpi/pipeline.h"

namespace hvd::ops::mpi {

/// One sum or average whose messages are int8: a reduce-scatter and then an allgather, segment by segment.
///
/// Tensors are cut into stripes, each with one member as its owner. The others send it their values, rounded.
/// It adds its own, rounds the sum and sends that to all, who therefore decode the same bits. So each member
/// rounds each element once, and one residual holds the errors of both steps.
///
/// A stripe's owner follows from its tensor alone. The bits thus do not depend on which tensors travel
/// together.
class Int8Allreduce {
 public:
  /// `ranks` are two or more ranks of the communicator. All arguments must outlive this object.
  Int8Allreduce(Context& context, std::span<const int> ranks, std::span<const Int8Piece> pieces, DType dtype);

  /// For a member. The stages get the extents of the pieces' stream.
  void run(const Reduction& reduction, const Stages& stages);
  /// Calls the stages in the same order, but sends nothing. It is for a rank that works in step with a
  /// member.
  void follow(const Stages& stages) const;

 private:
  struct Stripe {
    const Int8Piece* piece;
    size_t start;  ///< In elements, as is `count`.
    size_t count;
    size_t owner;
  };

  struct Plan {
    Extent bytes;
    std::vector<Stripe> stripes;
    /// For each member, the most bytes that its stripes take in a message.
    std::vector<size_t> room;
  };

  void add(const Stripe& stripe);
  std::byte* encode(const Stripe& stripe, std::span<const std::byte*> addends, std::byte* out) const;
  void send_to_owners(const Plan& plan, Segment& segment) const;
  void send_sums(const Plan& plan, Segment& segment) const;
  void decode(const Plan& plan, const Segment& segment) const;

  Context& context_;
  std::span<const int> ranks_;
  DType dtype_;
  size_t self_;
  size_t part_;
  float factor_ = 1;
  std::vector<Plan> segments_;
};

}  // namespace hvd::ops::mpi
