#include "ops/mpi/mailbox.h"

namespace hvd::ops::mpi {

Mailbox::Mailbox(const Communicator& comm) : rank_(comm.rank), incoming_(comm), outgoing_(comm) { listen(); }

void Mailbox::listen() {
  incoming_.receive(kAnyPeer, Tag::kControl, std::as_writable_bytes(std::span(&landing_, 1)));
}

void Mailbox::send(int peer, std::string_view text) {
  do {
    Fragment& fragment = unsent_.emplace_back();
    fragment.sender = rank_;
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

std::optional<Mailbox::Letter> Mailbox::receive() {
  while (has_mail()) {
    const int sender = landing_.sender;
    const bool last = landing_.last;
    unfinished_[sender].append(landing_.text.data(), std::min<size_t>(landing_.size, landing_.text.size()));
    listen();
    if (last) return Letter{sender, std::exchange(unfinished_[sender], {})};
  }
  return std::nullopt;
}

void Mailbox::close() {
  incoming_.cancel();
  outgoing_.cancel();
}

}  // namespace hvd::ops::mpi
