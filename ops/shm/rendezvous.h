#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/base/file.h"
#include "ops/base/waiter.h"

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
};

/// Meets the host's other ranks on a Unix socket named after the job, and calls `enter` with the file of
/// their shared memory. Returns once every rank's `enter` has. Processes of other users are turned away.
void meet(const RendezvousOptions& options, const std::function<void(const File&)>& enter);

}  // namespace hvd::ops::shm
