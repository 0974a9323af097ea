#pragma once

#include <functional>
#include <string>

#include "core/negotiation/wire.h"

namespace hvd::core {

/// A message between the ranks' monitors, which bypasses the negotiation. The notes of one sender arrive
/// in order, and before its departure. Unless many are queued, they also arrive before any other decision
/// that needed a later announcement of that sender.
struct Note {
  enum class Topic : uint8_t { kWatchdog, kUnwrappedCheck, kTimeline };
  static constexpr int kToAll = -1;
  /// Starts every encoded note. A negotiation message starts with its number of entries, which is never zero.
  static constexpr std::string_view kMark{"\0N", 2};

  Topic topic = Topic::kWatchdog;
  int from = 0;
  int to = kToAll;
  std::string text;

  bool is_for(int rank) const { return to == kToAll ? rank != from : rank == to; }

  std::string encode() const {
    std::string message(kMark);
    wire::Writer out(message);
    out.number(topic);
    out.number(from);
    out.number(to - kToAll);
    out.text(text);
    return message;
  }

  /// For a message that starts with `kMark`.
  static Note decode(std::string_view message) {
    wire::Reader in(message.substr(kMark.size()));
    return {in.number(Topic::kTimeline), in.number<int>(), in.number<int>() + kToAll, std::string(in.text())};
  }
};

using NoteListener = std::function<void(const Note&)>;
/// Queues a note for a rank, or for Note::kToAll. Safe on any thread.
using PostNote = std::function<void(int to, std::string text)>;

}  // namespace hvd::core
