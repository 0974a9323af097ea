#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/base/error.h"
#include "ops/base/file.h"
#include "ops/base/waiter.h"
#include "ops/rank_set.h"

namespace hvd::ops::shm {

struct RendezvousOptions {
  /// The same on all ranks of a job, and on no other job of this host.
  std::string job;
  /// The global ranks on this host, in order. The first is the host's leader.
  std::vector<int> ranks;
  /// This process's position in `ranks`.
  int self = 0;
  Duration timeout = std::chrono::seconds(30);
  Check check;
  /// Whether not even a job in another container can have the same name.
  bool is_job_random = false;
};

/// The name of the socket on which a job's ranks meet. The job's other sockets start with it.
std::string socket_name(std::string_view job);

/// The error for ranks that have not come in time.
Error absence_of(const RankSet& ranks, Duration timeout);

/// Meets the host's other ranks on a Unix socket named after the job, and calls `enter` with the file of
/// their shared memory. Returns once every rank's `enter` has. Processes of other users are turned away.
void meet(const RendezvousOptions& options, const std::function<void(const File&)>& enter);

}  // namespace hvd::ops::shm
