#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/negotiation/request.h"

namespace hvd::core {

/// The announcement that `rank` can submit nothing more until `awaited` is decided. `line` is its place in
/// the user's code. With `waits_for_any`, the decision on another of its requests may let it go on too.
Announcement blocked_announcement(int rank, const Key& awaited, std::string line, bool waits_for_any = false);
Announcement unblocked_announcement(int rank);
/// The announcement that `awaited` has passed its time limit.
Announcement timeout_announcement(int rank, const Key& awaited, Duration limit);
/// Says only that a request of `rank` may time out. The nodes of a tree then pass on what they hold back, so
/// that the error names no rank that has come.
Announcement timeout_warning(int rank);
/// The request that one of these announcements refers to, if any. It has only what identifies it.
std::optional<Key> awaited_in(const Announcement& blocked);

/// Which ranks are blocked on which undecided requests.
class Waits {
 public:
  /// The members that have yet to submit a request.
  using Missing = std::function<RankSet(const Key&)>;

  void add(const Key& awaited, const Announcement& blocked);
  void remove(const RankSet& ranks);
  void remove(const Key& decided) {
    std::erase_if(entries_, [&](const Entry& entry) { return entry.key == decided; });
  }

  RankSet blocked() const;
  /// Lists the ranks that wait only for each other; empty if there are none.
  std::string find_deadlock(const Missing& missing, const RankSet& present) const;

 private:
  struct Entry {
    Key key;
    std::string line;
    bool waits_for_any;
    RankSet ranks;
  };

  std::vector<Entry> entries_;
};

}  // namespace hvd::core
