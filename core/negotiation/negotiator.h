#pragma once

#include <unordered_map>

#include "core/negotiation/message_matcher.h"
#include "core/negotiation/process_sets.h"
#include "core/negotiation/request.h"
#include "core/negotiation/waits.h"

namespace hvd::core {

/// Turns announcements into the job's order of decisions: a request is decided when the last member of its
/// set announces it, and a send when its receive is there. Pure and deterministic, so copies that are fed the
/// same announcements agree.
class Negotiator {
 public:
  explicit Negotiator(int size) : size_(size), sets_(size) {}

  /// Appends what this makes ready to `decided`.
  void receive(Announcement announcement, Batch& decided);

  const RankSet& joined() const { return joined_; }
  /// Whether a collective, a barrier or an agreement on that set waits for some of its members.
  bool has_undecided_on(int set) const {
    return std::ranges::any_of(pending_, [set](const auto& entry) {
      return entry.first.request->set == set && entry.first.request->kind <= Kind::kAgreement;
    });
  }

  const ProcessSets& sets() const { return sets_; }
  /// Whether some rank has announced a collective or a join that is not decided yet.
  bool has_undecided() const { return !pending_.empty() || !joined_.empty(); }

 private:
  struct Pending {
    uint64_t arrival = 0;
    int count = 0;
    /// One for each different version of the request.
    std::vector<Announcement> variants;

    RankSet holders() const;
  };
  using Table = std::unordered_map<Key, Pending, Key::Hash>;

  void leave(const Announcement& announcement, Batch& decided);
  void join(const Announcement& announcement, Batch& decided);
  void record_blocked(const Announcement& blocked, Batch& decided);
  void time_out(const Announcement& overdue, Batch& decided);
  void match(Announcement announcement, Batch& decided);
  /// The undecided request that `waiting` refers to, if its ranks hold one.
  std::optional<Key> find_awaited(const Announcement& waiting) const;
  RankSet missing_from(const Key& key) const;
  void decide_if_ready(Table::iterator entry, int last, Batch& decided);
  void judge(const Pending& pending, Decision& decision);
  void record(Decision decision, Batch& decided);

  /// What the first rank to leave with a subject said about it.
  struct FinalValue {
    std::string value;
    int rank = 0;
    bool was_contradicted = false;
  };

  int size_;
  ProcessSets sets_;
  Table pending_;
  MessageMatcher messages_;
  RankSet joined_;
  std::unordered_map<std::string, FinalValue> final_values_;
  Waits waits_;
  bool is_deadlocked_ = false;
  uint64_t arrivals_ = 0;
  int64_t sets_added_ = 0;
  int64_t agreements_ = 0;
};

}  // namespace hvd::core
