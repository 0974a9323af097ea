#include "core/training/reducer_group.h"

#include <algorithm>
#include <array>
#include <limits>

namespace hvd::core {

/// What all members together said in a roll call.
struct ReducerGroup::Roll {
  /// The reducer whose round comes now; 0 if none is due.
  int64_t next = 0;
  bool more_are_due = false;
  /// A reducer that some rank has dropped, or 0. If there is one, nothing else in this roll counts.
  int64_t dropped = 0;
  bool any_in_pass = false;
  bool any_in_synchronize = false;
  bool any_in_step = false;
  bool compares_replicas = false;

  /// A rank stays until those with a lesser errand have come as far as it has.
  bool lets_go(Errand errand) const {
    if (more_are_due || dropped != 0) return false;
    if (errand == Errand::kPass) return true;
    return !any_in_pass && (errand == Errand::kSynchronize || !any_in_synchronize);
  }

  bool lets_all_go() const {
    return lets_go(any_in_step ? Errand::kStep : any_in_synchronize ? Errand::kSynchronize : Errand::kPass);
  }
};

int64_t ReducerGroup::agree_on(std::vector<Term> terms, const ReducerOptions& options,
                               const Check& interrupt) const {
  // These come first, where they line up even if the models differ in length.
  terms.insert(terms.begin(), {{"op", std::string(name_of(options.op))},
                               {"gradient_predivide_factor", cat(options.predivide)}});
  return poll_.runtime().agree("DistributedOptimizer", std::move(terms), poll_.set(), interrupt);
}

std::shared_ptr<GradientReducer> ReducerGroup::add(int64_t id, std::span<const size_t> sizes,
                                                   ReducerOptions options,
                                                   std::unique_ptr<Gradients> gradients) {
  auto reducer = std::make_shared<GradientReducer>(poll_, id, sizes, options, std::move(gradients));
  reducers_.emplace(id, reducer);
  return reducer;
}

std::vector<std::shared_ptr<GradientReducer>> ReducerGroup::live() {
  std::erase_if(reducers_, [&](const auto& entry) {
    return entry.second.expired() && dropped_.insert(entry.first).second;
  });
  std::vector<std::shared_ptr<GradientReducer>> reducers;
  for (const auto& [id, reducer] : reducers_) {
    if (auto alive = reducer.lock()) reducers.push_back(std::move(alive));
  }
  return reducers;
}

std::shared_ptr<GradientReducer> ReducerGroup::find(int64_t id) {
  const auto entry = reducers_.find(id);
  if (auto reducer = entry == reducers_.end() ? nullptr : entry->second.lock()) return reducer;
  fail(ErrorCode::kMismatch, "other ranks reduce the gradients of an optimizer that rank ",
       poll_.runtime().placement().rank, " does not have. Wrap and keep the same optimizers on every rank.");
}

void ReducerGroup::retire(int64_t id) {
  dropped_.erase(id);
  const auto entry = reducers_.extract(id);
  if (const auto reducer = entry ? entry.mapped().lock() : nullptr) reducer->retire();
}

void ReducerGroup::end_pass() {
  const auto reducers = live();
  std::vector<GradientReducer*> due;
  for (const auto& reducer : reducers) {
    if (reducer->end_pass()) due.push_back(reducer.get());
  }
  if (!due.empty()) attend(Errand::kPass, due);
}

void ReducerGroup::abandon_pass() {
  for (const auto& reducer : live()) reducer->abandon_pass();
}

void ReducerGroup::synchronize(std::span<GradientReducer* const> reducers) {
  attend(Errand::kSynchronize, reducers);
}

void ReducerGroup::step(std::span<GradientReducer* const> reducers) {
  attend(Errand::kStep, reducers);
  reducers[0]->on_step();
}

void ReducerGroup::attend(Errand errand, std::span<GradientReducer* const> reducers) {
  if (std::exchange(busy_, true)) {
    fail(ErrorCode::kUnsupported,
         "two threads train at the same time on one process set. Let them take turns, in the same order on "
         "every rank.");
  }
  try {
    serve(errand, reducers);
    busy_ = false;
  } catch (...) {
    busy_ = false;
    for (const auto& reducer : live()) reducer->stop_watching();
    abandon_pass();
    throw;
  }
}

void ReducerGroup::serve(Errand errand, std::span<GradientReducer* const> reducers) {
  std::vector<int64_t> due;
  for (GradientReducer* reducer : reducers) {
    if (errand == Errand::kPass || (!reducer->is_retired() && reducer->has_unreduced()))
      due.push_back(reducer->id());
  }
  std::vector<std::shared_ptr<GradientReducer>> served;
  Roll roll;
  do {
    if (errand != Errand::kPass && reducers[0]->is_retired()) {
      fail(ErrorCode::kMismatch,
           "another rank has dropped this optimizer. Keep the same optimizers on every rank.");
    }
    roll = call_roll(errand, reducers, due, !served.empty());
    if (roll.dropped != 0) {
      retire(roll.dropped);
      std::erase(due, roll.dropped);
    }
    if (roll.next == 0 || roll.dropped != 0) continue;
    served.push_back(find(roll.next));
    served.back()->stop_watching();
    served.back()->run_round();
    std::erase(due, roll.next);
  } while (!roll.lets_go(errand));

  if (roll.lets_all_go()) {
    for (const auto& reducer : live()) reducer->stop_watching();
  } else {
    for (const auto& reducer : served) reducer->watch_for_edits();
  }
  // All ranks leave a step at the same roll call.
  if (errand == Errand::kStep) reducers[0]->replicas().on_step(roll.compares_replicas);
}

ReducerGroup::Roll ReducerGroup::call_roll(Errand errand, std::span<GradientReducer* const> reducers,
                                           std::span<const int64_t> due, bool has_served) {
  // Only the highest vote survives, so a lowest value travels negated.
  enum : size_t {
    kHighestDue,
    kLowestDue,
    kInPass,
    kInSynchronize,
    kHighestStep,
    kLowestStep,
    kEdited,
    kDropped,
    kCompare,
    kFields
  };
  constexpr int64_t kAbstain = std::numeric_limits<int64_t>::min();
  const int64_t stepping = errand == Errand::kStep ? reducers[0]->id() : 0;
  const auto all = live();
  // A step ends the watch over every optimizer's gradients, so it answers for them all.
  const bool edited = errand == Errand::kPass ? std::ranges::any_of(reducers, &GradientReducer::was_edited)
                                              : std::ranges::any_of(all, &GradientReducer::was_edited);
  std::array<int64_t, kFields> votes{};
  votes[kHighestDue] = due.empty() ? 0 : std::ranges::max(due);
  votes[kLowestDue] = due.empty() ? kAbstain : -std::ranges::min(due);
  votes[kInPass] = errand == Errand::kPass ? 1 : 0;
  votes[kInSynchronize] = errand == Errand::kSynchronize ? 1 : 0;
  votes[kHighestStep] = stepping;
  votes[kLowestStep] = stepping == 0 ? kAbstain : -stepping;
  votes[kEdited] = edited ? 1 : 0;
  votes[kDropped] = dropped_.empty() ? 0 : *dropped_.rbegin();
  votes[kCompare] = errand == Errand::kStep && reducers[0]->replicas().is_due() ? 1 : 0;
  poll_.take_highest("hvdcpp.roll_call", std::span<int64_t>(votes));

  if (votes[kEdited] != 0) {
    const RankSet editors = poll_.who(edited);
    const RankSet waiting = poll_.who(has_served);
    fail(ErrorCode::kMismatch, editors.to_string(),
         " changed the gradients after backward(), by clipping, unscaling or a skipped step, but ",
         waiting.to_string(),
         " ran fewer backward passes and could not follow. Run the same passes on every "
         "rank, or call optimizer.synchronize() on every rank before gradients are changed.");
  }
  if (votes[kHighestStep] != 0 && votes[kHighestStep] != -votes[kLowestStep]) {
    fail(ErrorCode::kMismatch, poll_.who(stepping == votes[kHighestStep]).to_string(),
         " called step() on another optimizer than the rest. Step the same optimizers, in the same order, on "
         "every rank.");
  }
  return {.next = votes[kHighestDue],
          .more_are_due = votes[kHighestDue] != 0 && votes[kHighestDue] != -votes[kLowestDue],
          .dropped = votes[kDropped],
          .any_in_pass = votes[kInPass] != 0,
          .any_in_synchronize = votes[kInSynchronize] != 0,
          .any_in_step = votes[kHighestStep] != 0,
          .compares_replicas = votes[kCompare] != 0};
}

}  // namespace hvd::core
