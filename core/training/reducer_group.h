#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "core/training/gradient_reducer.h"

namespace hvd::core {

/// The reducers of one process set. Not thread-safe.
///
/// Ranks may differ in which optimizers a pass reaches, and in how many passes they run. So whenever a pass
/// ends or a step begins, they hold a roll call that says whose round is due, and each rank serves every
/// round.
class ReducerGroup {
 public:
  explicit ReducerGroup(Poll poll) : poll_(std::move(poll)) {}

  /// All members call this together, for the id of a new reducer. It throws unless they pass the same options
  /// and the same `terms`, which describe the model.
  int64_t agree_on(std::vector<Term> terms, const ReducerOptions& options, const Check& interrupt) const;
  std::shared_ptr<GradientReducer> add(int64_t id, std::span<const size_t> sizes, ReducerOptions options,
                                       std::unique_ptr<Gradients> gradients);

  /// The outermost backward has ended. Returns when the gradients that are due have been reduced.
  void end_pass();
  void abandon_pass();

  /// Completes what is pending in `reducers`, and serves other ranks' passes until they all wait too.
  void synchronize(std::span<GradientReducer* const> reducers);
  /// Likewise, until all ranks are here to step `reducers[0]`. The rest hold parameters that it shares.
  void step(std::span<GradientReducer* const> reducers);

 private:
  enum class Errand : uint8_t { kPass, kSynchronize, kStep };
  struct Roll;

  std::vector<std::shared_ptr<GradientReducer>> live();
  void attend(Errand errand, std::span<GradientReducer* const> reducers);
  void serve(Errand errand, std::span<GradientReducer* const> reducers);
  Roll call_roll(Errand errand, std::span<GradientReducer* const> reducers, std::span<const int64_t> due,
                 bool has_served);
  std::shared_ptr<GradientReducer> find(int64_t id);
  void retire(int64_t id);

  Poll poll_;
  std::map<int64_t, std::weak_ptr<GradientReducer>> reducers_;
  /// Reducers that this rank no longer has. Garbage collection drops them at different times on each rank.
  std::set<int64_t> dropped_;
  bool busy_ = false;
};

}  // namespace hvd::core
