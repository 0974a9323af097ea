#include "core/transport/combining_transport.h"

namespace hvd::core {

CombiningTransport::CombiningTransport(const ops::shm::RendezvousOptions& rendezvous, const Options& options)
    : SharedMemoryTransport(rendezvous, options), node_(rank_, size_, options.cache_capacity) {}

/// They leave in `receive`, after the children's mail has been read, so that the tree knows who came last.
void CombiningTransport::announce(std::span<const Announcement> announcements) {
  unsent_.insert(unsent_.end(), announcements.begin(), announcements.end());
}

bool CombiningTransport::has_unsent() const {
  return !unsent_.empty() || node_.has_queued() || SharedMemoryTransport::has_unsent();
}

void CombiningTransport::exchange_messages() {
  mailbox_.flush();
  ring_.flush();
  do {
    read_ring();
    read_mail();
  } while (send_due_messages());
}

/// Reading to the end makes sure that the last rank to write wakes those who wait for it.
void CombiningTransport::read_ring() {
  while (const auto message = ring_.read()) {
    const int sender = static_cast<int>(message->sender);
    CombiningNode::Outcome outcome = node_.read(sender, message->text);
    outcome.concerned.for_each([&](int rank) { ring_.alert(rank); });
    for (int rank = 0; outcome.recalls && rank < size_; ++rank) {
      if (peers_.member(rank).is_in_tree) ring_.alert(rank);
    }
    // Nobody waits for another rank's departure, so a driver could stop reading just before it.
    const auto is_departure = [](const Decision& d) { return d.key.request->kind == Kind::kLeave; };
    if (sender == rank_ && std::ranges::any_of(outcome.batch, is_departure)) {
      for (int rank = 0; rank < size_; ++rank) peers_.member(rank).doorbell.ring();
    }
    if (!outcome.batch.empty()) decided_.push_back(std::move(outcome.batch));
  }
}

void CombiningTransport::read_mail() {
  while (const auto message = mailbox_.receive()) {
    if (message->text.starts_with(Note::kMark)) {
      if (listener_) listener_(Note::decode(message->text));
      continue;
    }
    read_ring();
    node_.deliver(static_cast<int>(message->sender), message->text);
  }
}

bool CombiningTransport::may_leave_now(const Announcement& announcement) {
  const Kind kind = announcement.key.request->kind;
  // A rank that has left sends nothing more, so its departure waits for its notes, such as its last spans.
  if (kind == Kind::kLeave) return !mailbox_.has_unsent();
  if (kind != Kind::kTimeout) return true;
  // The warning recalls the trees. However short the time limit, ranks that have come need time to say so.
  if (awaited_in(announcement)) return Clock::now() >= timeouts_due_;
  timeouts_due_ = Clock::now() + kCheckInterval;
  return true;
}

bool CombiningTransport::send_due_messages() {
  for (; !unsent_.empty() && may_leave_now(unsent_.front()); unsent_.pop_front()) {
    node_.announce(std::move(unsent_.front()));
  }
  const std::vector<TreeNode::Message> messages = node_.take_messages();
  // What came before the flag was set has woken nobody, but the driver looks for news before it rests.
  if (is_in_tree_ != node_.is_in_tree()) peers_.member(rank_).is_in_tree = is_in_tree_ = !is_in_tree_;
  bool has_written = false;
  for (const TreeNode::Message& message : messages) {
    if (message.peer == CombiningNode::kRing) {
      ring_.append(message.text);
      has_written = true;
      continue;
    }
    // A parent that has yet to announce the request itself can do nothing with it, and may be computing.
    mailbox_.send(message.peer, message.text, /*wakes=*/false);
    if (ops::shm::Member& parent = peers_.member(message.peer); parent.is_in_tree) parent.doorbell.ring();
  }
  return has_written;
}

}  // namespace hvd::core
