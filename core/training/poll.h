#pragma once

#include <span>
#include <string>
#include <type_traits>

#include "core/runtime.h"
#include "core/training/gradients.h"

namespace hvd::core {

/// Small votes among the members of a process set. A rank in join() votes the lowest value.
class Poll {
 public:
  Poll(Runtime& runtime, int set, Wait wait)
      : runtime_(runtime), set_(set), members_(runtime.members(set)), wait_(std::move(wait)) {}

  Runtime& runtime() const { return runtime_; }
  int set() const { return set_; }
  const RankSet& members() const { return members_; }
  int size() const { return members_.size(); }
  void wait(Operation& operation) const { wait_(operation); }

  /// Replaces each vote by the highest of any member. Returns how many members voted.
  template <class T>
  int take_highest(std::string name, std::span<T> votes) const {
    static_assert(std::is_same_v<T, uint8_t> || std::is_same_v<T, int64_t>);
    Collective collective{.name = std::move(name), .set = set_, .op = ReduceOp::kMax, .fusable = false};
    collective.inputs.push_back({.data = reinterpret_cast<std::byte*>(votes.data()),
                                 .dtype = sizeof(T) == 1 ? DType::kUInt8 : DType::kInt64,
                                 .shape = {std::ssize(votes)}});
    const Handle operation = runtime_.submit(std::move(collective), Schedule::kOnWait);
    try {
      wait_(*operation);
    } catch (...) {
      runtime_.detach(*operation);
      throw;
    }
    return size() - operation->absent;
  }

  /// The ranks that say yes. For error messages: its cost grows with the set.
  RankSet who(bool yes) const {
    const std::vector<int> ranks = members_.to_vector();
    std::vector<uint8_t> votes(ranks.size());
    votes[members_.position_of(runtime_.placement().rank)] = yes ? 1 : 0;
    take_highest("hvdcpp.who", std::span(votes));
    RankSet ayes;
    for (size_t member = 0; member < ranks.size(); ++member) {
      if (votes[member] != 0) ayes.add(ranks[member]);
    }
    return ayes;
  }

 private:
  Runtime& runtime_;
  int set_;
  RankSet members_;
  Wait wait_;
};

}  // namespace hvd::core
