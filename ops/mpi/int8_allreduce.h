#pragma once

#include <vector>

#include "ops/mpi/bruck.h"

namespace hvd::ops::mpi {

/// One sum or average whose messages are int8: a reduce-scatter and then an allgather, segment by segment.
///
/// Tensors are cut into stripes, each with one member as its owner. The others send it their values, rounded.
/// It adds its own, rounds the sum and sends that to all, who therefore decode the same bits. So each member
/// rounds each element once, and one residual holds the errors of both steps.
///
/// On many hosts the values reach the owner by Bruck's rounds. A member then adds what it has received to its
/// own values before it rounds them and passes them on, so it still rounds each element once.
///
/// A stripe's owner follows from its tensor alone. The bits thus do not depend on which tensors travel
/// together.
class Int8Allreduce {
 public:
  /// `ranks` are two or more ranks of the communicator, on that many `hosts`. All arguments must outlive this
  /// object.
  Int8Allreduce(Context& context, std::span<const int> ranks, size_t hosts, std::span<const Int8Piece> pieces,
                DType dtype);

  /// Stages for this object's segments, whose work gets the extents of the pieces' stream.
  Stages stages(const std::function<void(Extent)>& before, const std::function<void(Extent)>& after) const;
  /// For a member.
  void run(const Reduction& reduction, Stages& stages);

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

  class Relay;

  void add(const Stripe& stripe);
  std::byte* encode(const Stripe& stripe, std::span<const std::byte*> addends, std::byte* out) const;
  void send_to_owners(const Plan& plan, Segment& segment) const;
  void send_sums(const Plan& plan, Segment& segment) const;
  /// `sums` has each owner's message.
  void decode(const Plan& plan, std::vector<const std::byte*> sums) const;
  void run_pairwise(Stages& stages) const;
  void run_in_rounds(Stages& stages) const;

  Context& context_;
  std::span<const int> ranks_;
  DType dtype_;
  size_t self_;
  size_t part_;
  bool has_many_hosts_;
  float factor_ = 1;
  std::vector<Plan> segments_;
};

}  // namespace hvd::ops::mpi
