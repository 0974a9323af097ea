#include "core/training/round_scheduler.h"

#include <algorithm>
#include <array>
#include <limits>

namespace hvd::core {
namespace {

/// The id of one of these reducers whose replicas should be compared at the end of this pass, or 0.
int64_t due_for_comparison(std::span<GradientReducer* const> reducers) {
  const auto found = std::ranges::find_if(reducers, [](GradientReducer* reducer) {
    return !reducer->is_retired() && reducer->replicas().is_due_in_pass();
  });
  return found == reducers.end() ? 0 : (*found)->id();
}

bool was_edited(GradientReducer* reducer) { return reducer->edits().was_edited(); }

}  // namespace

/// What all members together have said in a control round.
struct RoundScheduler::ControlResult {
  /// The reducer whose round comes now; 0 if none is due.
  int64_t next = 0;
  bool more_are_due = false;
  /// A reducer that some rank has dropped, or 0. If there is one, the other fields do not count.
  int64_t dropped = 0;
  bool any_in_pass = false;
  bool any_in_synchronize = false;
  bool any_in_step = false;
  /// A reducer whose replicas are compared now, because its passes go on with no step; or 0.
  int64_t compares_in_pass = 0;
  /// These two concern the optimizer that steps, and count once all members are in step().
  ReplicaComparison::Findings findings{};
  bool only_some_discarded = false;

  /// A rank stays until the ranks in an earlier phase have come as far as it has.
  bool may_leave(TrainingPhase phase) const {
    if (more_are_due || dropped != 0) return false;
    if (phase == TrainingPhase::kEndOfPass) return true;
    return !any_in_pass && (phase == TrainingPhase::kSynchronize || !any_in_synchronize);
  }

  bool all_may_leave() const {
    if (any_in_step) return may_leave(TrainingPhase::kStep);
    return may_leave(any_in_synchronize ? TrainingPhase::kSynchronize : TrainingPhase::kEndOfPass);
  }
};

void RoundScheduler::remove(const GradientReducer& reducer) {
  if (reducers_.erase(reducer.id()) > 0) dropped_.insert(reducer.id());
}

GradientReducer& RoundScheduler::find(int64_t id) {
  if (const auto entry = reducers_.find(id); entry != reducers_.end()) return *entry->second;
  fail(ErrorCode::kMismatch, "other ranks reduce the gradients of an optimizer that rank ",
       context_.runtime.placement().rank, " does not have. Wrap and keep the same optimizers on every rank.");
}

void RoundScheduler::retire(int64_t id) {
  dropped_.erase(id);
  if (const auto entry = reducers_.extract(id)) entry.mapped()->retire();
}

void RoundScheduler::before_pass() {
  const auto guard = lock_.lock_unless_busy();
  if (!guard) return;
  for (const auto& [id, reducer] : reducers_) reducer->before_pass();
}

void RoundScheduler::end_pass() {
  // A set that another thread keeps busy is an error only if this pass has gradients for it.
  const auto guard = has_reports_.exchange(false) ? lock_.lock() : lock_.lock_unless_busy();
  if (!guard) return;
  std::vector<GradientReducer*> due;
  for (const auto& [id, reducer] : reducers_) {
    if (reducer->end_pass()) due.push_back(reducer);
  }
  if (due.empty()) return;
  lock_.begin_collective();
  run_rounds(TrainingPhase::kEndOfPass, due);
  show_warnings();
}

void RoundScheduler::show_warnings() {
  for (const std::string& text : std::exchange(context_.warnings, {})) warn_(text);
}

void RoundScheduler::abandon_pass() {
  has_reports_ = false;
  if (const auto guard = lock_.lock_unless_busy()) return abandon_all();
  lock_.run_or_defer([this] { abandon_all(); });
}

void RoundScheduler::abandon_all() {
  for (const auto& [id, reducer] : reducers_) reducer->abandon_pass();
}

void RoundScheduler::synchronize(TrainingPhase phase, GradientReducer& own,
                                 std::span<const int64_t> co_owners, bool in_closure) {
  std::vector<GradientReducer*> reducers{&own};
  for (const int64_t id : co_owners) {
    if (const auto entry = reducers_.find(id); entry != reducers_.end()) reducers.push_back(entry->second);
  }
  for (GradientReducer* reducer : reducers) reducer->loop_check().before_synchronize();
  const ControlResult last = run_rounds(phase, reducers);
  if (phase == TrainingPhase::kStep) {
    // All ranks leave a step after the same control round, so they can compare their weights together.
    if (last.only_some_discarded) own.loop_check().on_disagreement();
    own.replicas().on_step(last.findings, in_closure);
    own.on_step();
  }
  show_warnings();
}

/// At the end of a pass, `reducers` are those that are due. Otherwise the first is the one that was called.
RoundScheduler::ControlResult RoundScheduler::run_rounds(TrainingPhase phase, Reducers reducers) try {
  if (phase == TrainingPhase::kEndOfPass && try_without_control_round(reducers)) {
    reset_edits();
    return {};
  }
  std::vector<int64_t> due;
  for (GradientReducer* reducer : reducers) {
    if (phase == TrainingPhase::kEndOfPass || (!reducer->is_retired() && reducer->needs_round())) {
      due.push_back(reducer->id());
    }
  }
  std::vector<GradientReducer*> reduced;
  ControlResult result;
  do {
    if (phase != TrainingPhase::kEndOfPass && reducers[0]->is_retired()) {
      fail(ErrorCode::kMismatch,
           "another rank has dropped this optimizer. Keep the same optimizers on every rank.");
    }
    result = control_round(phase, reducers, due, !reduced.empty());
    if (result.dropped == 0 && result.compares_in_pass != 0) {
      find(result.compares_in_pass).replicas().compare_in_pass();
    }
    if (result.dropped != 0) {
      retire(result.dropped);
      std::erase(due, result.dropped);
    } else if (result.next != 0) {
      GradientReducer& next = *reduced.emplace_back(&find(result.next));
      next.edits().reset();
      next.run_round();
      std::erase(due, result.next);
    }
  } while (!result.may_leave(phase));

  if (result.all_may_leave()) {
    reset_edits();
  } else {
    for (GradientReducer* reducer : reduced) reducer->watch_for_edits();
  }
  return result;
} catch (...) {
  reset_edits();
  abandon_all();
  throw;
}

void RoundScheduler::reset_edits() {
  for (const auto& [id, reducer] : reducers_) reducer->edits().reset();
}

/// Returns true if all members have ended a pass alike, and the rounds have run.
bool RoundScheduler::try_without_control_round(Reducers due) {
  next_try_.count_step();
  const bool has_news = context_.interrupted || !dropped_.empty() || due_for_comparison(due) != 0 ||
                        std::ranges::any_of(due, was_edited);
  if (has_news || !next_try_.is_due()) return false;
  std::vector<Tally> tallies;
  std::string said;
  std::optional<size_t> carrier;
  for (GradientReducer* reducer : due) {
    const Tally& tally = tallies.emplace_back(reducer->own_tally());
    if (tally.has(Tally::kReordered)) return false;
    if (!carrier && reducer->has_late(tally)) carrier = tallies.size() - 1;
    said += cat(reducer->id(), ":", tally.bytes());
  }
  if (!carrier) return false;
  const std::optional<int> active_ranks =
      due[*carrier]->try_round(tallies[*carrier], {"the tallies", cat(std::hash<std::string>()(said))});
  if (!active_ranks) {
    next_try_.start_gap();
    return false;
  }
  next_try_ = {};
  for (size_t i = 0; i < due.size(); ++i) {
    tallies[i].set_active_ranks(*active_ranks);
    if (i != carrier) due[i]->run_round(tallies[i]);
  }
  return true;
}

/// Whether the other ranks have completed a round that this one left by an exception.
bool RoundScheduler::has_missed_round() {
  if (!context_.interrupted) return false;
  const bool has_run = unless_ranks_differ([&] { wait_for(context_, *context_.interrupted); });
  context_.interrupted = nullptr;
  return has_run;
}

RoundScheduler::ControlResult RoundScheduler::control_round(TrainingPhase phase, Reducers reducers,
                                                            std::span<const int64_t> due, bool has_reduced) {
  // The all-reduce keeps the highest value, so a lowest one travels negated.
  enum : size_t {
    kHighestDue,
    kLowestDue,
    kInPass,
    kInSynchronize,
    kHighestStep,
    kLowestStep,
    kEdited,
    kInterrupted,
    kDropped,
    kCompare,
    kCompareInPass,
    kHighestHyperparameters,
    kLowestHyperparameters,
    kKept,
    kDiscarded,
    kFields
  };
  constexpr int64_t kNoValue = std::numeric_limits<int64_t>::min();
  const int64_t stepping = phase == TrainingPhase::kStep ? reducers[0]->id() : 0;
  // synchronize() and step() end the watch over every optimizer's gradients, so they report on them all.
  const bool edited =
      phase == TrainingPhase::kEndOfPass
          ? std::ranges::any_of(reducers, was_edited)
          : std::ranges::any_of(reducers_, was_edited, [](auto& entry) { return entry.second; });
  std::array<int64_t, kFields> values{};
  values[kHighestDue] = due.empty() ? 0 : std::ranges::max(due);
  values[kLowestDue] = due.empty() ? kNoValue : -std::ranges::min(due);
  values[kInPass] = phase == TrainingPhase::kEndOfPass ? 1 : 0;
  values[kInSynchronize] = phase == TrainingPhase::kSynchronize ? 1 : 0;
  values[kHighestStep] = stepping;
  values[kLowestStep] = stepping == 0 ? kNoValue : -stepping;
  values[kEdited] = edited ? 1 : 0;
  const bool was_interrupted = has_missed_round();
  values[kInterrupted] = was_interrupted ? 1 : 0;
  values[kDropped] = dropped_.empty() ? 0 : *dropped_.rbegin();
  values[kLowestHyperparameters] = kNoValue;
  if (phase == TrainingPhase::kStep) {
    GradientReducer& own = *reducers[0];
    values[kCompare] = static_cast<int64_t>(own.replicas().is_due());
    values[kHighestHyperparameters] = own.replicas().hyperparameters();
    values[kLowestHyperparameters] = -values[kHighestHyperparameters];
    values[kKept] = static_cast<int64_t>(own.loop_check().has_kept());
    values[kDiscarded] = static_cast<int64_t>(own.loop_check().has_discarded());
  } else if (phase == TrainingPhase::kEndOfPass) {
    values[kCompareInPass] = due_for_comparison(reducers);
  }
  const auto exchange = [&] {
    allreduce_max(context_, std::string(kControlRound), std::span<int64_t>(values));
  };
  // Ranks that tried to do without a control round come for the second time.
  if (!unless_ranks_differ(exchange)) exchange();

  if (values[kInterrupted] != 0) {
    fail(ErrorCode::kMismatch, "an exception interrupted backward() on ",
         ranks_where(context_, was_interrupted).to_string(),
         " while it waited for the other ranks, so the ranks' gradients differ. End the job after such an "
         "exception, or have the signal handler set a flag and act on it in the training loop.");
  }
  if (values[kEdited] != 0) {
    const RankSet editors = ranks_where(context_, edited);
    const RankSet waiting = ranks_where(context_, has_reduced);
    fail(ErrorCode::kMismatch, editors.to_string(),
         " changed the gradients after backward(), by clipping, unscaling or a skipped step, but ",
         waiting.to_string(),
         " ran fewer backward passes and could not follow. Run the same passes on every "
         "rank, or call optimizer.synchronize() on every rank before gradients are changed.");
  }
  if (values[kHighestStep] != 0 && values[kHighestStep] != -values[kLowestStep]) {
    fail(ErrorCode::kMismatch, ranks_where(context_, stepping == values[kHighestStep]).to_string(),
         " called step() on another optimizer than the rest. Step the same optimizers, in the same order, on "
         "every rank.");
  }
  return {.next = values[kHighestDue],
          .more_are_due = values[kHighestDue] != 0 && values[kHighestDue] != -values[kLowestDue],
          .dropped = values[kDropped],
          .any_in_pass = values[kInPass] != 0,
          .any_in_synchronize = values[kInSynchronize] != 0,
          .any_in_step = values[kHighestStep] != 0,
          .compares_in_pass = values[kCompareInPass],
          .findings = {.compare = values[kCompare] != 0,
                       .hyperparameters_differ =
                           -values[kHighestHyperparameters] != values[kLowestHyperparameters]},
          .only_some_discarded = values[kKept] != 0 && values[kDiscarded] != 0};
}

}  // namespace hvd::core
