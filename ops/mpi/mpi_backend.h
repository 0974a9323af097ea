#pragma once

#include <vector>

#include "ops/backend.h"
#include "ops/mpi/bruck.h"
#include "ops/mpi/library_collectives.h"

namespace hvd::ops::mpi {

/// Collectives over MPI, a few segments at a time. docs/scaling.md says which algorithm runs when.
///
/// On few hosts, each member sends straight to every other, and the kernels of the shared-memory backend
/// reduce what has come. That takes the fewest rounds, and large sums run in rank order. On many hosts the
/// work goes to `LibraryCollectives`, and what they cannot do goes to `BruckCollectives` and `BinomialTree`.
class MpiBackend final : public Backend {
 public:
  /// `ranks` are two or more ranks of the communicator, on that many `hosts`. A rank that is not among them
  /// may only ask for a pace.
  MpiBackend(Context& context, std::vector<int> ranks, size_t hosts);

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override;
  void allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) override;
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override;
  void allgather(ConstBytes in, std::span<const Bytes> out) override;
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override;
  void alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) override;
  void gather(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) override;
  void scatter(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) override;
  void broadcast(std::span<const Piece> pieces, int root) override;

  /// These two call the stages for segments of the pace below. The reduction is never widened.
  void allreduce(const PieceStream& stream, const Reduction& reduction, Stages& stages);
  void broadcast(const PieceStream& stream, size_t root, Stages& stages);
  Pace allreduce_pace(const Reduction& reduction) const;
  Pace broadcast_pace(size_t size) const;

 private:
  bool library_reduces(const Reduction& reduction) const {
    return library_ && LibraryCollectives::can_reduce(reduction);
  }
  bool library_broadcasts(size_t size) const;
  bool trusts_library() const;

  /// The message for these bytes of a reduction. Between hosts it leaves out zero blocks, using `spare`.
  ConstBytes message_for(ConstBytes data, std::byte* spare) const;
  void allreduce_small(const PieceStream& stream, const Reduction& reduction);
  void allreduce_by_tree(const PieceStream& stream, const Reduction& reduction);
  void allreduce_pairwise(const PieceStream& stream, const Reduction& reduction, Stages& stages);
  void reducescatter_pairwise(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction);
  void broadcast_by_tree(const PieceStream& stream, size_t root, Stages& stages);
  /// Starts with the member after this one, so that not all members turn to the same peer at once.
  template <class Visit>
  void for_each_peer(const Visit& visit) const;

  Context& context_;
  Pipelining pipelining_;
  std::vector<int> ranks_;
  size_t self_;
  size_t hosts_;
  std::vector<const std::byte*> sources_;
  std::optional<BruckCollectives> bruck_;  // On many hosts.
  std::optional<LibraryCollectives> library_;
};

}  // namespace hvd::ops::mpi
