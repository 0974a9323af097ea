#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/shm/local_peers.h"

namespace hvd::ops::shm {

/// Messages of any length from one rank of a host to another, in order. Never blocks.
///
/// Each pair of ranks has a pipe of its own. So, unlike in the MessageRing, a rank that has stopped holds up
/// only its own messages.
class Mailbox {
 public:
  struct Message {
    size_t sender;
    std::string text;
  };

  explicit Mailbox(LocalPeers& peers);

  /// What does not fit into the pipe yet waits for a later `flush`. A full pipe always wakes the recipient.
  void send(size_t recipient, std::string_view text, bool wakes = true);
  /// Drops what is addressed to ranks that are gone.
  void flush();
  bool has_unsent() const { return has_unsent_; }

  /// Whether `receive` may find a message.
  bool has_mail() const {
    return !unread_.empty() ||
           std::ranges::any_of(senders_, [](const auto& bits) { return bits.load() != 0; });
  }
  std::optional<Message> receive();

 private:
  /// A message travels as its length and then its text.
  using Length = uint64_t;

  /// Returns whether it has written anything.
  bool write_to(size_t recipient);
  void read_pipes();
  void read_from(size_t sender);
  std::optional<std::string> take_whole_message(size_t sender);

  LocalPeers& peers_;
  std::span<std::atomic<uint64_t>> senders_;  // The words of `Member::senders` that are in use.
  std::vector<std::string> unsent_;           // For each recipient.
  std::vector<std::string> received_;  // For each sender: the bytes that `receive` has not returned yet.
  bool has_unsent_ = false;
  std::deque<size_t> unread_;  // The senders for which `received_` may hold whole messages.
};

}  // namespace hvd::ops::shm
