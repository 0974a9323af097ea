#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string>

#include "ops/mpi/communicator.h"

namespace hvd::ops::mpi {

/// Messages of any length between this rank and a few peers, in order. Never blocks.
class Mailbox {
 public:
  struct Message {
    int sender = 0;
    std::string text;
  };

  Mailbox(const Communicator& comm, std::span<const int> peers);

  void send(int peer, std::string_view text);
  /// Whether some message has not left yet. Calling it moves them on.
  bool is_sending();

  /// Whether `receive` may find a message.
  bool has_mail();
  std::optional<Message> receive();

  /// The last call.
  void close();

 private:
  /// Small enough for every MPI to send at once, without waiting for the receiver.
  struct Fragment {
    uint16_t size;
    bool last;
    std::array<char, 2040> text;
  };

  /// Each peer has a receive of its own. With one for MPI_ANY_SOURCE, MPICH stops delivering when messages
  /// from this host and from another arrive together.
  struct Inbox {
    Inbox(const Communicator& comm, int sender) : peer(sender), transfer(comm) { listen(); }
    void listen() { transfer.receive(peer, Tag::kControl, std::as_writable_bytes(std::span(&landing, 1))); }

    int peer;
    Fragment landing{};
    std::string unfinished;
    Transfers transfer;
  };

  std::deque<Inbox> inboxes_;
  std::deque<Fragment> unsent_;
  Transfers outgoing_;
};

}  // namespace hvd::ops::mpi
