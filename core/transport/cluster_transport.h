#pragma once

#include "core/transport/cluster.h"

namespace hvd::core {

/// A job that spans hosts, or was told to use MPI alone. Negotiation runs over a tree with rank 0 at its
/// root.
std::unique_ptr<Transport> make_cluster_transport(Cluster cluster, const Options& options,
                                                  const Check& interrupt);

}  // namespace hvd::core
