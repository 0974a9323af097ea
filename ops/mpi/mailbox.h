#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "ops/mpi/communicator.h"

namespace hvd::ops::mpi {

/// Messages of any length between any two ranks, in order. Never blocks.
class Mailbox {
 public:
  struct Letter {
    int sender = 0;
    std::string text;
  };

  explicit Mailbox(const Communicator& comm);

  void send(int peer, std::string_view text);
  /// Whether some message has not left yet. Calling it moves them on.
  bool is_sending();

  /// Whether `receive` may find a letter.
  bool has_mail() { return incoming_.progress() == 0; }
  std::optional<Letter> receive();

  /// The last call.
  void close();

 private:
  /// Small enough for every MPI to send at once, without waiting for the receiver.
  struct Fragment {
    int32_t sender;
    uint16_t size;
    bool last;
    std::array<char, 2040> text;
  };

  void listen();

  int rank_;
  Fragment landing_{};
  std::map<int, std::string> unfinished_;
  std::deque<Fragment> unsent_;
  Transfers incoming_;
  Transfers outgoing_;
};

}  // namespace hvd::ops::mpi
