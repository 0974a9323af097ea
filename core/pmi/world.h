#pragma once

#include "core/launch.h"
#include "core/options.h"
#include "core/pmi/client.h"

/// The MPI world of a launch that has a `rendezvous`. Like MPI itself, it lasts until the process ends.
namespace hvd::core::pmi {

/// Meets the other ranks, and starts MPI with them if they need it. Otherwise it returns a name under which
/// they can meet on their one host. Once MPI runs, it returns at once.
std::optional<std::string> meet(const Launch& launch, const Options& options, const Check& interrupt);

/// The connection by which `meet` has started MPI, or null.
Client* world();

/// Whether that world has lost a rank. Cheap enough for a tight loop.
bool has_lost_rank();

/// Throws if that world has lost a rank, or if such news comes within `patience`.
void check_world(Duration patience = {});

}  // namespace hvd::core::pmi
