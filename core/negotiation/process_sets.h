#pragma once

#include <map>

#include "core/negotiation/request.h"

namespace hvd::core {

/// Ranks that make collectives together. A group is a process set that its members have made alone. It may
/// repeat the ranks of another set, gives them any order, and ignores join().
struct ProcessSet {
  RankSet members;
  /// The ranks of a group, in its order. Empty for any other set, whose ranks are in ascending order.
  std::vector<int> order;
  /// If not empty, a request has passed its time limit, and all requests of the set fail with this text.
  std::string timeout;
  /// The members that have left a group. It is removed when all have.
  RankSet left;

  bool is_group() const { return !order.empty(); }
  /// A member's place in the set's order.
  int place_of(int rank) const {
    if (!is_group()) return members.position_of(rank);
    return static_cast<int>(std::ranges::find(order, rank) - order.begin());
  }
};

/// The job's process sets, as the decisions applied so far have left them.
class ProcessSets {
 public:
  explicit ProcessSets(int size) : sets_{{kGlobalSet, {RankSet::range(0, size)}}} {}

  void apply(const Decision& decision) {
    const Request& request = *decision.key.request;
    if (request.kind == Kind::kTimeout && sets_.contains(request.set)) {
      sets_.at(request.set).timeout = decision.objection;
    }
    if (!decision.objection.empty()) return;
    if (adds_set(request.kind)) sets_.emplace(decision.value, ProcessSet{request.members, request.order});
    if (request.kind == Kind::kRemoveSet) sets_.erase(request.target);
    if (request.kind == Kind::kLeaveGroup) leave_group(request.set, static_cast<int>(decision.value));
    if (request.kind == Kind::kLeave) departed_.push_back(static_cast<int>(decision.value));
  }

  /// Null for a set that does not exist.
  const ProcessSet* find(int id) const {
    const auto set = sets_.find(id);
    return set == sets_.end() ? nullptr : &set->second;
  }

  /// The ranks that may take part in a request. Null if its set does not exist.
  const RankSet* members_of(const Request& request) const {
    if (request.kind == Kind::kAddGroup) return &request.members;
    const ProcessSet* set = find(request.set);
    return set == nullptr ? nullptr : &set->members;
  }

  /// Whether a rank in join() counts as having made the request.
  bool follows_join(const Request& request) const {
    const ProcessSet* set = find(request.set);
    return set != nullptr && !set->is_group() && request.kind != Kind::kAddGroup &&
           !is_point_to_point(request.kind);
  }

  bool can_complete(const Request& request) const {
    const ProcessSet* set = find(request.set);
    return set != nullptr && set->timeout.empty() && lost_rank(request) < 0;
  }

  /// Whether the rank has left the job or that set, which must exist.
  bool has_left(int rank, int set) const {
    return std::ranges::find(departed_, rank) != departed_.end() || sets_.at(set).left.contains(rank);
  }

  /// A rank that the request needs, and that has left the job or the group; or -1. The request's set must
  /// exist.
  int lost_rank(const Request& request) const {
    const ProcessSet& set = *find(request.set);
    if (departed_.empty() && set.left.empty()) return -1;
    RankSet needed = *members_of(request);
    if (is_point_to_point(request.kind) && request.target != kAnySource) needed = {request.target};
    if (request.target == kAnySource && remaining_in(set).size() > 1) return -1;
    const RankSet left = set.left.within(needed);
    const int departed = first_to_leave(needed);
    return departed >= 0 || left.empty() ? departed : left.first();
  }

  RankSet remaining_in(const ProcessSet& set) const {
    return set.members.within(present()).without(set.left);
  }

  const RankSet& everyone() const { return sets_.at(kGlobalSet).members; }
  RankSet present() const { return everyone().without(RankSet(departed_)); }
  size_t departed_count() const { return departed_.size(); }
  const std::map<int, ProcessSet>& all() const { return sets_; }

 private:
  void leave_group(int id, int rank) {
    const auto entry = sets_.find(id);
    if (entry == sets_.end() || !entry->second.is_group()) return;
    entry->second.left.add(rank);
    if (remaining_in(entry->second).empty()) sets_.erase(entry);
  }

  int first_to_leave(const RankSet& ranks) const {
    const auto first = std::ranges::find_if(departed_, [&](int rank) { return ranks.contains(rank); });
    return first == departed_.end() ? -1 : *first;
  }

  std::map<int, ProcessSet> sets_;
  std::vector<int> departed_;
};

}  // namespace hvd::core
