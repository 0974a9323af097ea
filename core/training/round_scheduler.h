#pragma once

#include <map>
#include <set>
#include <span>
#include <vector>

#include "core/training/gradient_reducer.h"
#include "core/training/training_lock.h"

namespace hvd::core {

/// Where a rank is when it takes part in rounds.
enum class TrainingPhase : uint8_t { kEndOfPass, kSynchronize, kStep };

/// Decides whose round runs next, among the reducers of one process set.
///
/// Ranks may differ in which optimizers a pass reaches, and in how many passes they run. So whenever a pass
/// ends or a step begins, they hold a *control round*: an all-reduce that names a reducer whose round is due
/// on some rank. Every rank then runs that round, and this repeats until none is due.
///
/// At the end of an ordinary pass all ranks have the same to say, and negotiation can prove that for free. A
/// rank then sends its last bucket under the control round's name, with a hash of its tallies as a term. If
/// any other rank differs, or is in a real control round, all get a mismatch, and hold a real one.
class RoundScheduler {
 public:
  RoundScheduler(Runtime& runtime, const Blocking& blocking, const Warn& warn, int set)
      : context_{runtime, blocking, set, runtime.members(set)}, warn_(warn), lock_(blocking) {}

  const TrainingContext& context() const { return context_; }
  TrainingLock& lock() { return lock_; }

  // These three take the lock themselves.

  /// The outermost backward is about to begin. An adapter that guards every parameter need not call it.
  void before_pass();
  /// The outermost backward has ended. Returns when the gradients that are due have been reduced.
  void end_pass();
  void abandon_pass();

  // The caller of the rest holds the lock.

  void on_report() { has_reports_.store(true, std::memory_order_relaxed); }
  void add(GradientReducer& reducer) { reducers_.emplace(reducer.id(), &reducer); }
  void remove(const GradientReducer& reducer);
  /// Completes the reduction for `own`, and runs the rounds of other ranks' passes until those ranks have
  /// come as far. `co_owners` are the ids of the reducers that own parameters which `own` holds too.
  void synchronize(TrainingPhase phase, GradientReducer& own, std::span<const int64_t> co_owners,
                   bool in_closure = false);

 private:
  struct ControlResult;
  using Reducers = std::span<GradientReducer* const>;

  ControlResult run_rounds(TrainingPhase phase, Reducers reducers);
  bool try_without_control_round(Reducers due);
  bool has_missed_round();
  void show_warnings();
  ControlResult control_round(TrainingPhase phase, Reducers reducers, std::span<const int64_t> due,
                              bool has_reduced);
  GradientReducer& find(int64_t id);
  void retire(int64_t id);
  void reset_edits();
  void abandon_all();

  const TrainingContext context_;
  const Warn& warn_;
  TrainingLock lock_;
  /// Whether the pass under way has reported a gradient to one of these reducers.
  std::atomic<bool> has_reports_ = false;
  std::map<int64_t, GradientReducer*> reducers_;
  /// Reducers that this rank has dropped, and the others have yet to hear of. Garbage collection drops an
  /// optimizer at a different time on each rank.
  std::set<int64_t> dropped_;
  /// When to try again to do without a control round, in a loop whose ranks keep differing.
  Backoff next_try_;
};

}  // namespace hvd::core
