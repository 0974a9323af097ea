#pragma once

#include "core/transport/transport.h"
#include "ops/mpi/communicator.h"

namespace hvd::core {

/// The ranks of a job that met through MPI.
struct Cluster {
  ops::mpi::Communicator comm;
  /// The ranks of each host, in the order of their first ranks.
  std::vector<RankSet> hosts;
  size_t own_host = 0;
  /// A name for the ranks of a host to meet under.
  std::string job;

  const RankSet& neighbours() const { return hosts[own_host]; }
  Placement placement() const;
};

/// Starts MPI, checks that its world is the launcher's, and learns which ranks share a host.
Cluster form_cluster(const Launch& launch, const Options& options, const Check& interrupt);

}  // namespace hvd::core
