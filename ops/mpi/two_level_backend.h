#pragma once

#include <memory>
#include <vector>

#include "ops/mpi/mpi_backend.h"
#include "ops/rank_set.h"

namespace hvd::ops {

/// Collectives over several hosts: shared memory within each, and MPI between one member of each, so that a
/// byte crosses the wire once. The two levels work on different segments at the same time.
class TwoLevelBackend final : public Backend {
 public:
  /// `hosts` are the members on each of two or more hosts. `local` joins those on this one.
  TwoLevelBackend(mpi::Context& context, std::vector<RankSet> hosts, std::unique_ptr<Backend> local);

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override;
  void allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) override;
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override;
  void allgather(ConstBytes in, std::span<const Bytes> out) override;
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override;
  void broadcast(std::span<const Piece> pieces, int root) override;

 private:
  /// A reduction cut in two: within a host, then between hosts.
  struct Levels {
    Reduction within;
    Reduction between;
  };

  bool should_stay_flat(const Reduction& reduction, size_t size) const;
  Levels levels_of(const Reduction& reduction) const;
  /// What a host does to each segment of an all-reduce. The arguments must outlive the result.
  mpi::Stages local_stages(const PieceStream& stream, const Reduction& within) const;
  /// The first member of each host.
  std::vector<int> leaders() const;
  bool is_leader() const { return hosts_[own_host_].first() == context_.comm.rank; }

  mpi::Context& context_;
  std::vector<RankSet> hosts_;
  RankSet members_;
  size_t own_host_ = 0;
  std::unique_ptr<Backend> local_;
  mpi::MpiBackend flat_;
  mpi::MpiBackend between_;  // Joins the leaders.
};

}  // namespace hvd::ops
