#pragma once

#include <deque>

#include "core/transport/transport.h"
#include "ops/shm/mailbox.h"
#include "ops/shm/message_ring.h"
#include "ops/shm/shm_backend.h"

namespace hvd::core {

/// What the transports of a job on one host share: a ring over which every rank runs the negotiator, and a
/// mailbox for notes. They differ in how announcements reach the ring.
class SharedMemoryTransport : public Transport {
 public:
  const ops::shm::LocalPeers& peers() const { return peers_; }

  Placement placement() const final {
    return {.rank = rank_, .size = size_, .local_rank = rank_, .local_size = size_};
  }
  ops::Waiter& waiter() final { return peers_.waiter(); }

  bool receive(Batch& batch) final {
    exchange_messages();
    if (decided_.empty()) return false;
    batch = std::move(decided_.front());
    decided_.pop_front();
    return true;
  }

  bool has_news() final { return !decided_.empty() || ring_.has_news() || mailbox_.has_mail(); }
  bool has_unsent() const override { return ring_.has_unsent() || mailbox_.has_unsent(); }

  /// A reader that makes room wakes nobody, so a rank with unsent messages polls.
  Duration sleep_limit(bool /*is_waiting*/) const final {
    return has_unsent() ? std::chrono::microseconds(200) : Duration::max();
  }

  void send(const Note& note) final {
    const std::string message = note.encode();
    for (int rank = 0; rank < size_; ++rank) {
      if (note.is_for(rank)) mailbox_.send(rank, message);
    }
  }
  void set_listener(const NoteListener& listener) final { listener_ = listener; }

  bool takes_compute_time() const final { return !peers_.has_spare_cores(); }

  std::unique_ptr<ops::Backend> make_backend(int set, const RankSet& members) final {
    return std::make_unique<ops::shm::ShmBackend>(peers_, members, set);
  }

  void check_peers() final {
    exchange_messages();
    peers_.check_peers();
  }
  void close(std::optional<int> culprit) final { peers_.leave(/*as_dead=*/culprit == rank_); }

 protected:
  SharedMemoryTransport(const ops::shm::RendezvousOptions& rendezvous, const Options& options)
      : rank_(rendezvous.self),
        size_(static_cast<int>(rendezvous.ranks.size())),
        peers_(rendezvous, options.reduce_threads),
        ring_(peers_),
        mailbox_(peers_) {}

  /// Sends what is due and reads what has come, which adds to `decided_`.
  virtual void exchange_messages() = 0;

  // NOLINTBEGIN(readability-identifier-naming): they are as private to the subclasses as their own members.
  int rank_;
  int size_;
  ops::shm::LocalPeers peers_;
  ops::shm::MessageRing ring_;
  ops::shm::Mailbox mailbox_;
  std::deque<Batch> decided_;
  NoteListener listener_;
  // NOLINTEND(readability-identifier-naming)
};

}  // namespace hvd::core
