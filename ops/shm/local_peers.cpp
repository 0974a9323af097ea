#include "ops/shm/local_peers.h"

#include "ops/base/error.h"
#include "ops/cpu/cores.h"

namespace hvd::ops::shm {

LocalPeers::LocalPeers(const RendezvousOptions& options, int threads)
    : self_(options.self), ranks_(options.ranks) {
  meet(options, [&](const File& memory) {
    segment_.emplace(memory, static_cast<int>(ranks_.size()));
    Member& self = member(self_);
    self.cores = cpu::affinity();
    self.quota = cpu::quota().value_or(CPU_SETSIZE);
    self.threads = threads;
    lifeline_.emplace(self);
  });
  share_cores();
  workers_.emplace(threads_);
  waiter_.emplace(member(self_).doorbell, crowded());
  std::vector<const Doorbell*> neighbours;
  for (size_t position = 0; position < ranks_.size(); ++position) {
    if (position != self_) neighbours.push_back(&member(position).doorbell);
  }
  waiter_->set_neighbours(std::move(neighbours));
}

/// Reads only shared memory, so that all ranks reach the same numbers.
void LocalPeers::share_cores() {
  cpu_set_t all_cores{};
  int quota = CPU_SETSIZE;
  for (const Member& peer : segment_->members()) {
    CPU_OR(&all_cores, &all_cores, &peer.cores);
    quota = std::min(quota, peer.quota);
  }
  cores_ = std::min(CPU_COUNT(&all_cores), quota);
  const int fair_share = std::max(1, cores_ / static_cast<int>(ranks_.size()));
  threads_ = static_cast<int>(kSlotSize / cpu::Workers::kGrain);
  for (const Member& peer : segment_->members()) {
    threads_ =
        std::min(threads_, peer.threads > 0 ? peer.threads : std::min(fair_share, CPU_COUNT(&peer.cores)));
  }
}

/// A background thread checks after each call. With many ranks, looking at them all would cost more than that
/// call.
bool LocalPeers::is_scan_due() const {
  constexpr size_t kFewRanks = 8;
  if (ranks_.size() <= kFewRanks) return true;
  const Clock::time_point now = Clock::now();
  if (now < next_scan_) return false;
  next_scan_ = now + Waiter::kCheckInterval / 2;
  return true;
}

void LocalPeers::check_peers() const {
  std::atomic<size_t>& first_death = segment_->shared_state().first_death;
  const size_t end = is_scan_due() ? ranks_.size() : 0;
  for (size_t position = 0, none = 0; position < end && first_death == 0; ++position) {
    if (position != self_ && Lifeline::has_died(member(position))) {
      first_death.compare_exchange_strong(none, position + 1);
    }
  }
  if (first_death == 0) return;
  const int rank = ranks_[first_death - 1];
  throw Error::shutdown(ErrorCode::kPeerLost, cat("rank ", rank, " has died; its own output may say why."),
                        rank);
}

}  // namespace hvd::ops::shm
