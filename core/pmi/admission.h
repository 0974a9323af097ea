#pragma once

#include "core/pmi/message.h"
#include "core/pmi/rendezvous.h"
#include "core/pmi/socket.h"

namespace hvd::core::pmi {

/// Who asks to be admitted. Ranks with equal `host` can share memory.
struct Member {
  int rank = 0;
  int size = 1;
  std::string host;
  /// As `Launch::depth`.
  int depth = 0;
  /// Whether it needs MPI even if all ranks share a host.
  bool needs_mpi = false;
};

/// Thrown if other ranks have come at a lesser depth, so that this process has only inherited its variables.
struct ChildOfRank : std::exception {};

/// A rank's connection to the server.
struct Link {
  Socket socket;
  MessageReader reader;
};

/// The two sides prove to each other that they know the secret. Returns false if the other is not this job's
/// server, or is too slow. Throws if it refuses this rank.
bool gain_admission(Link& link, const Rendezvous& rendezvous, const Member& member, Duration patience,
                    const Check& interrupt);

/// Tries the server's ports until it is admitted at one, since rank 0 may start late.
Link find_server(const Rendezvous& rendezvous, const Member& member, Duration timeout,
                 const Check& interrupt);

/// The advice at the end of each error about ranks that have not met in time.
inline constexpr std::string_view kStartAdvice =
    "Check that every rank calls it, with the same MASTER_PORT and with rank 0's host in MASTER_ADDR, or "
    "allow more time with HOROVOD_START_TIMEOUT. A process that is to run alone must unset WORLD_SIZE.";

}  // namespace hvd::core::pmi
