#pragma once

#include <vector>

#include "ops/backend.h"
#include "ops/mpi/pipeline.h"

namespace hvd::ops::mpi {

/// Collectives over MPI's non-blocking sends and receives, a few segments at a time.
///
/// Only bytes travel, and the kernels of the shared-memory backend reduce them. So every dtype and count
/// works with every MPI, a process set needs no communicator, and large sums run in rank order.
class MpiBackend final : public Backend {
 public:
  /// `ranks` are two or more ranks of the communicator. `spans_hosts` says whether they are on several hosts.
  MpiBackend(Context& context, std::vector<int> ranks, bool spans_hosts = true);

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override;
  void allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) override;
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override;
  void allgather(ConstBytes in, std::span<const Bytes> out) override;
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override;
  void broadcast(std::span<const Piece> pieces, int root) override;

  void allreduce(const PieceStream& stream, const Reduction& reduction, const Stages& stages);
  void broadcast(const PieceStream& stream, size_t root, const Stage& after);

  /// These call the stages in the same order as the two methods above, but send nothing. They are for a rank
  /// that is no member, and works in step with its host's leader through shared memory.
  void follow_allreduce(Extent whole, const Stages& stages) const;
  void follow_broadcast(Extent whole, const Stage& after) const;

 private:
  /// The message for these bytes of a reduction. Between hosts it leaves out zero blocks, using `spare`.
  ConstBytes message_for(ConstBytes data, std::byte* spare) const;
  void allreduce_small(const PieceStream& stream, const Reduction& reduction);
  void allreduce_by_tree(const PieceStream& stream, const Reduction& reduction);
  /// Starts with the member after this one, so that not all members turn to the same peer at once.
  template <class Visit>
  void for_each_peer(const Visit& visit) const;

  Context& context_;
  Pipelining pipelining_;
  std::vector<int> ranks_;
  size_t self_;
  bool spans_hosts_;
  std::vector<const std::byte*> sources_;
};

}  // namespace hvd::ops::mpi
