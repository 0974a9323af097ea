#pragma once

#include <memory>
#include <vector>

#include "ops/mpi/host_order.h"
#include "ops/mpi/mpi_backend.h"
#include "ops/rank_set.h"

namespace hvd::ops {

/// Collectives over several hosts: shared memory within each, and MPI between them, so that a byte crosses
/// the wire once. The two levels work on different segments at the same time.
///
/// The members with the same position on each host form a rail. A large transfer is cut into stripes, and
/// each rail sends and sums one. The first member of a host is its leader, and does that for a small one.
class TwoLevelBackend final : public Backend {
 public:
  /// `hosts` are the members on each of two or more hosts. `local` joins those on this one.
  TwoLevelBackend(mpi::Context& context, const std::vector<RankSet>& hosts, std::unique_ptr<Backend> local);

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override;
  void allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) override;
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override;
  void allgather(ConstBytes in, std::span<const Bytes> out) override;
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override;
  void alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) override;
  void gather(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) override;
  void scatter(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) override;
  void broadcast(std::span<const Piece> pieces, int root) override;

 private:
  /// A reduction cut in two: within a host, then between hosts.
  struct Levels {
    Reduction within;
    Reduction between;
  };
  class Stripes;

  bool has_many_hosts() const { return hosts_.count() >= mpi::kManyHosts; }
  bool should_stay_flat(const Reduction& reduction, size_t size) const;
  Levels levels_of(const Reduction& reduction) const;
  /// How many rails share a transfer of that size.
  size_t rails_for(size_t size) const;
  Waiter::Progress keep_mpi_moving(size_t rails) const;
  /// Combines the host's parts of a segment, so that each rail's member has the result for its stripe.
  void reduce_within(const Stripes& stripes, size_t segment, const Reduction& within);
  /// Hands each rail's part of a segment to the host's other members.
  void share_within(const Stripes& stripes, size_t segment);
  /// The same for the rails' shares of `block`.
  void share_within(Bytes block, size_t rails);

  mpi::Context& context_;
  HostOrder hosts_;
  size_t rails_;
  std::unique_ptr<Backend> local_;
  mpi::MpiBackend flat_;
  mpi::MpiBackend between_;  // Joins this member's rail, or the leaders if it is on none.
};

}  // namespace hvd::ops
