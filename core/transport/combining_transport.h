#pragma once

#include <deque>

#include "core/negotiation/combining_node.h"
#include "core/transport/transport.h"
#include "ops/shm/mailbox.h"
#include "ops/shm/message_ring.h"

namespace hvd::core {

/// A job of many ranks on one host. As with few, every rank runs the negotiator over a ring, and notes go
/// through a mailbox. But announcements are first combined in a tree, whose links are that mailbox too.
class CombiningTransport final : public Transport {
 public:
  /// Up to this many ranks, it is quicker for each to read every announcement.
  static constexpr int kMostWithoutTree = 8;

  CombiningTransport(const ops::shm::RendezvousOptions& rendezvous, const Options& options);

  const ops::shm::LocalPeers& peers() const { return peers_; }

  Placement placement() const override {
    return {.rank = rank_, .size = size_, .local_rank = rank_, .local_size = size_};
  }
  ops::Waiter& waiter() override { return peers_.waiter(); }

  void announce(std::span<const Announcement> announcements) override;
  bool receive(Batch& batch) override;
  bool has_news() override { return !decided_.empty() || ring_.has_news() || mailbox_.has_mail(); }
  bool has_unsent() const override;
  Duration sleep_limit(bool is_waiting) const override;

  void send(const Note& note) override;
  void set_listener(const NoteListener& listener) override { listener_ = listener; }

  bool takes_compute_time() const override { return !peers_.has_spare_cores(); }
  std::unique_ptr<ops::Backend> make_backend(int set, const RankSet& members) override;

  void check_peers() override;
  void close(std::optional<int> culprit) override { peers_.leave(/*as_dead=*/culprit == rank_); }

 private:
  void exchange_messages();
  void read_ring();
  void read_mail();
  bool may_leave_now(const Announcement& announcement);
  /// Returns whether it has written to the ring.
  bool send_due_messages();

  int rank_;
  int size_;
  ops::shm::LocalPeers peers_;
  ops::shm::MessageRing ring_;
  ops::shm::Mailbox mailbox_;
  CombiningNode node_;
  std::deque<Announcement> unsent_;
  Clock::time_point timeouts_due_;
  bool is_in_tree_ = false;
  std::deque<Batch> decided_;
  NoteListener listener_;
};

}  // namespace hvd::core
