#pragma once

#include <functional>
#include <vector>

#include "ops/backend.h"
#include "ops/cpu/piece_stream.h"
#include "ops/mpi/communicator.h"

namespace hvd::ops::mpi {

/// Work on each segment, in step with a transfer.
using Stage = std::function<void(Extent)>;

struct Stages {
  Stage before;  ///< The segment is about to be sent.
  Stage after;   ///< It has arrived.
};

/// How a long transfer is cut up.
struct Pipelining {
  size_t message_size;
  /// How many steps a segment has between its stages, and so how many are under way at once.
  size_t lag;
};

/// MPI sends messages of this size eagerly. Longer ones need a handshake, which would queue behind the data
/// and leave the network idle.
inline constexpr Pipelining kOverNetwork{size_t{60} << 10, 4};
/// Within a host, MPI copies by one system call a message, and there is no wire to keep busy.
inline constexpr Pipelining kWithinHost{size_t{2} << 20, 1};

/// What the MPI backends of one rank share. They run one at a time.
struct Context {
  Communicator comm;
  const Waiter* waiter = nullptr;
  Pipelining pipelining = kOverNetwork;
  Buffer scratch;
};

/// Collectives over MPI's non-blocking sends and receives, a few segments at a time.
///
/// Only bytes travel, and the kernels of the shared-memory backend reduce them. So every dtype and count
/// works with every MPI, a process set needs no communicator, and large sums run in rank order.
class MpiBackend final : public Backend {
 public:
  /// `ranks` are two or more ranks of the communicator.
  MpiBackend(Context& context, std::vector<int> ranks);

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override;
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
  struct Segment;
  class Window;

  void allreduce_small(const PieceStream& stream, const Reduction& reduction);
  void allreduce_by_tree(const PieceStream& stream, const Reduction& reduction);
  /// Starts with the member after this one, so that not all members turn to the same peer at once.
  template <class Visit>
  void for_each_peer(const Visit& visit) const;

  Context& context_;
  Pipelining pipelining_;
  std::vector<int> ranks_;
  size_t self_;
  std::vector<const std::byte*> sources_;
};

}  // namespace hvd::ops::mpi
