#include "ops/mpi/mailbox.h"

namespace hvd::ops::mpi {

Mailbox::Mailbox(const Communicator& comm, std::span<const int> peers) : outgoing_(comm) {
  for (const int peer : peers) inboxes_.emplace_back(comm, peer);
}

void Mailbox::send(int peer, std::string_view text) {
  do {
    Fragment& fragment = unsent_.emplace_back();
    fragment.size = static_cast<uint16_t>(text.copy(fragment.text.data(), fragment.text.size()));
    text.remove_prefix(fragment.size);
    fragment.last = text.empty();
    const auto bytes = std::as_bytes(std::span(&fragment, 1));
    outgoing_.send(peer, Tag::kControl, bytes.first(offsetof(Fragment, text) + fragment.size));
  } while (!text.empty());
}

bool Mailbox::is_sending() {
  for (const size_t pending = outgoing_.progress(); unsent_.size() > pending;) unsent_.pop_front();
  return !unsent_.empty();
}

bool Mailbox::has_mail() {
  return std::ranges::any_of(inboxes_, [](Inbox& inbox) { return inbox.transfer.progress() == 0; });
}

std::optional<Mailbox::Message> Mailbox::receive() {
  for (Inbox& inbox : inboxes_) {
    while (inbox.transfer.progress() == 0) {
      const Fragment& fragment = inbox.landing;
      const bool last = fragment.last;
      inbox.unfinished.append(fragment.text.data(), std::min<size_t>(fragment.size, fragment.text.size()));
      inbox.listen();
      if (last) return Message{inbox.peer, std::exchange(inbox.unfinished, {})};
    }
  }
  return std::nullopt;
}

void Mailbox::close() {
  for (Inbox& inbox : inboxes_) inbox.transfer.cancel();
  outgoing_.cancel();
}

}  // namespace hvd::ops::mpi
