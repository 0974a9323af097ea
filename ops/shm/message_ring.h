#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/shm/local_peers.h"

namespace hvd::ops::shm {

/// Messages that any rank of a host may append, and that all of them read in one order. Never blocks.
class MessageRing {
 public:
  struct Message {
    size_t sender;
    std::string_view text;  ///< Valid until the next `read`.
  };

  explicit MessageRing(LocalPeers& host);

  /// What does not fit yet waits for a later `flush`.
  void append(std::string_view text);
  void flush();
  bool has_unsent() const { return !unsent_.empty(); }

  bool has_news() const { return cell(cursor_).written.load() == cursor_ + 1; }
  std::optional<Message> read();

  /// Wakes `member` if it has not read as far as this rank. An awake driver is left alone, which keeps
  /// cache traffic out of tight loops, so use this only for a message that the member is waiting for.
  void alert(size_t member) const;

 private:
  RingCell& cell(uint64_t position) const { return ring_.cells[position % kRingCells]; }
  /// Returns the part of `text` that did not fit.
  std::string_view write(std::string_view text);
  void refresh_limit(uint64_t tail);

  LocalPeers& host_;
  Ring& ring_;
  uint64_t cursor_ = 0;
  uint64_t limit_ = kRingCells;  // Cells below this are known to be free.
  std::deque<std::string> unsent_;
  std::vector<std::string> fragments_;  // For each sender, the message that is being put together.
  std::string message_;
};

}  // namespace hvd::ops::shm
