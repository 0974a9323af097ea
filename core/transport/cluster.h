#pragma once

#include "core/transport/transport.h"
#include "ops/mpi/pipeline.h"
#include "ops/mpi/process.h"

namespace hvd::core {

/// The ranks of a job that met through MPI.
struct Cluster {
  ops::mpi::Communicator comm;
  /// The ranks of each host, in the order of their first ranks.
  std::vector<RankSet> hosts;
  size_t own_host = 0;
  /// A name for the ranks of a host to meet under.
  std::string job;
  /// Whether its ranks have the launcher's numbers.
  bool is_whole_world = true;
  ops::mpi::Tuning tuning;

  const RankSet& neighbours() const { return hosts[own_host]; }
  Placement placement() const;
};

/// Starts MPI, checks that its world is the launcher's, and learns which ranks share a host.
Cluster form_cluster(const Launch& launch, const Options& options, const Check& interrupt);

/// Every rank of `comm` calls this. It throws on all, and frees `comm`, if any has another runtime on MPI.
ops::mpi::Lease lease_mpi(const ops::mpi::Communicator& comm, const Check& interrupt);

/// A job that spans hosts, or was told to use MPI alone. Negotiation runs over a tree with rank 0 at its
/// root.
std::unique_ptr<Transport> make_cluster_transport(Cluster cluster, const Options& options,
                                                  const Check& interrupt);

}  // namespace hvd::core
