#pragma once

#include <deque>

#include "core/negotiation/combining_node.h"
#include "core/transport/shared_memory_transport.h"

namespace hvd::core {

/// A job of many ranks on one host. As with few, every rank runs the negotiator over a ring, and notes go
/// through a mailbox. But announcements are first combined in a tree, whose links are that mailbox too.
class CombiningTransport final : public SharedMemoryTransport {
 public:
  CombiningTransport(const ops::shm::RendezvousOptions& rendezvous, const Options& options);

  void announce(std::span<const Announcement> announcements) override;
  bool has_unsent() const override;

 private:
  void exchange_messages() override;
  void read_ring();
  void read_mail();
  bool may_leave_now(const Announcement& announcement);
  /// Returns whether it has written to the ring.
  bool send_due_messages();

  CombiningNode node_;
  std::deque<Announcement> unsent_;
  Clock::time_point timeouts_due_;
  bool is_in_tree_ = false;
};

}  // namespace hvd::core
