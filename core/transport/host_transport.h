#pragma once

#include "core/transport/transport.h"

namespace hvd::core {

/// A job on one host. Announcements go into a log in shared memory, and every rank runs its own negotiator
/// over that log, so all reach the same order with no leader to wait for.
std::unique_ptr<Transport> make_host_transport(const Launch& launch, const Options& options,
                                               const Check& interrupt);

}  // namespace hvd::core
