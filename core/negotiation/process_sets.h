#pragma once

#include <map>

#include "core/negotiation/request.h"

namespace hvd::core {

/// The job's process sets, as the decisions applied so far have left them.
class ProcessSets {
 public:
  explicit ProcessSets(int size) : sets_{{kGlobalSet, RankSet::range(0, size)}} {}

  void apply(const Decision& decision) {
    if (!decision.objection.empty()) return;
    const Request& request = *decision.key.request;
    if (request.kind == Kind::kAddSet) sets_.emplace(decision.value, request.members);
    if (request.kind == Kind::kRemoveSet) sets_.erase(request.target);
    if (request.kind == Kind::kLeave) departed_.push_back(static_cast<int>(decision.value));
  }

  /// Null for a set that does not exist.
  const RankSet* find(int id) const {
    const auto set = sets_.find(id);
    return set == sets_.end() ? nullptr : &set->second;
  }

  /// Null also for a set that a member has left: none of its requests can complete.
  const RankSet* find_whole(int id) const {
    const RankSet* members = find(id);
    return members != nullptr && first_to_leave(*members) < 0 ? members : nullptr;
  }

  /// -1 if all of `members` are still here.
  int first_to_leave(const RankSet& members) const {
    for (const int rank : departed_) {
      if (members.contains(rank)) return rank;
    }
    return -1;
  }

  RankSet present() const { return sets_.at(kGlobalSet).without(RankSet(departed_)); }
  size_t departed_count() const { return departed_.size(); }
  const std::map<int, RankSet>& all() const { return sets_; }

 private:
  std::map<int, RankSet> sets_;
  std::vector<int> departed_;
};

}  // namespace hvd::core
