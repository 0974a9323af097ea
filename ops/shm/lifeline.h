#pragma once

#include <future>
#include <thread>

#include "ops/shm/segment.h"

namespace hvd::ops::shm {

/// Shows other processes that this one lives, by a thread that holds a robust mutex.
///
/// The kernel marks the mutex when the process dies. Unlike a socket, a forked child does not keep it
/// alive, and unlike a pidfd, it works between pid namespaces and on any kernel.
class Lifeline {
 public:
  explicit Lifeline(Member& self);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline();

  /// Whether `member` ended without destroying its lifeline. Does not block.
  static bool has_died(Member& member);

 private:
  std::promise<void> release_;
  std::thread holder_;
};

}  // namespace hvd::ops::shm
