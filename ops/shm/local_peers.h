#pragma once

#include <optional>
#include <vector>

#include "ops/cpu/workers.h"
#include "ops/shm/lifeline.h"
#include "ops/shm/rendezvous.h"
#include "ops/shm/segment.h"

namespace hvd::ops::shm {

/// The ranks of this host, with the memory that they share. They are named by their position, the local rank.
class LocalPeers {
 public:
  /// Blocks until all have arrived. `threads` is how many cores one reduction may use; 0 for a fair share.
  explicit LocalPeers(const RendezvousOptions& options, int threads = 0);

  size_t self() const { return self_; }
  /// The global rank of each position.
  const std::vector<int>& ranks() const { return ranks_; }
  const Segment& segment() const { return *segment_; }
  Member& member(size_t position) const {
    if (position != self_) ++peer_accesses_;
    return segment_->members()[position];
  }
  /// How often this rank has turned to another, to read from it, write to it or wake it.
  size_t peer_accesses() const { return peer_accesses_; }

  /// Whether the ranks outnumber the cores that they can use. The same on all of them, like `threads`.
  bool crowded() const { return cores_ < static_cast<int>(ranks_.size()); }
  bool has_spare_cores() const { return cores_ > static_cast<int>(ranks_.size()); }
  int threads() const { return threads_; }

  cpu::Workers& workers() { return *workers_; }
  Waiter& waiter() { return *waiter_; }

  /// Throws if a rank of this host has died.
  void check_peers() const;
  /// After this the others do not wait for this rank. Its memory stays mapped. `as_dead` says that it will
  /// not finish what it has begun, so the others must fail.
  void leave(bool as_dead = false) {
    if (as_dead) member(self_).presence = Presence::kDead;
    lifeline_.reset();
  }

 private:
  void share_cores();
  bool is_scan_due() const;

  size_t self_;
  std::vector<int> ranks_;
  int cores_ = 1;
  int threads_ = 1;
  mutable size_t peer_accesses_ = 0;
  mutable Clock::time_point next_scan_;
  std::optional<Segment> segment_;
  std::optional<Lifeline> lifeline_;
  std::optional<cpu::Workers> workers_;
  std::optional<Waiter> waiter_;
};

}  // namespace hvd::ops::shm
