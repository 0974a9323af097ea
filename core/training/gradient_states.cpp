#include "core/training/gradient_states.h"

#include <algorithm>
#include <numeric>

namespace hvd::core {

void GradientStates::inherit(const GradientStates& old, std::span<const int64_t> previous) {
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (previous[i] < 0) continue;
    const Entry& before = old.entries_.at(previous[i]);
    entries_[i].state = before.state;
    entries_[i].rescale_factor = before.rescale_factor;
    if (needs_rescaling(i)) gradients_.guard({&i, 1});
  }
}

void GradientStates::set_owned(Indices parameters) {
  for (Entry& entry : entries_) entry.is_owned = false;
  for (const size_t parameter : parameters) entries_[parameter].is_owned = true;
}

std::vector<int> GradientStates::forms(Indices parameters) {
  if (parameters.empty()) return {};
  std::vector<int> forms = gradients_.forms(parameters);
  for (size_t k = 0; k < parameters.size(); ++k) {
    if (!entries_[parameters[k]].is_owned) forms[k] = Gradients::kNone;
  }
  return forms;
}

bool GradientStates::find_local() {
  // A new tensor may hold local values or be derived from the reduced ones. Only an average is right for
  // both.
  for (const size_t i : op_ == ReduceOp::kAverage ? gradients_.replaced() : std::vector<size_t>()) {
    if (!needs_rescaling(i)) mark_local(i);
  }
  std::vector<size_t> candidates;
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].state != State::kReduced) candidates.push_back(i);
  }
  const std::vector<int> found = forms(candidates);
  bool any_is_local = false;
  for (size_t k = 0; k < candidates.size(); ++k) {
    const size_t i = candidates[k];
    // A result from an earlier step may be averaged again, which changes nothing, but not summed again.
    const bool must_reduce =
        found[k] != Gradients::kNone && (is_local(i) || !needs_rescaling(i) || !gradients_.is_remembered(i));
    entries_[i].state = must_reduce ? State::kLocal : State::kUnknown;
    if (must_reduce) entries_[i].rescale_factor = 1.0;
    any_is_local = any_is_local || must_reduce;
  }
  return any_is_local;
}

void GradientStates::on_round(Indices reduced, int active_ranks, int size) {
  // If a later pass adds to a result, each active rank contributes that result again. Ranks in join() do not.
  double factor = 1.0;
  if (op_ == ReduceOp::kAverage) factor = static_cast<double>(size) / active_ranks;
  if (op_ == ReduceOp::kSum) factor = 1.0 / active_ranks;

  for (Entry& entry : entries_) {
    if (entry.state == State::kLocal) entry.state = State::kUnknown;
  }
  for (const size_t parameter : reduced) {
    entries_[parameter].state = State::kReduced;
    entries_[parameter].rescale_factor = factor;
  }
  if (factor == 1.0) return;
  std::vector<size_t> all(entries_.size());
  std::iota(all.begin(), all.end(), 0);
  gradients_.guard(all);
}

void GradientStates::forget_reduced() {
  for (Entry& entry : entries_) {
    if (entry.state == State::kReduced) entry.state = State::kUnknown;
  }
}

bool GradientStates::any_needs_rescaling() const {
  return std::ranges::any_of(entries_, [](const Entry& entry) { return entry.rescale_factor != 1.0; });
}

void GradientStates::on_step() {
  forget_reduced();
  if (any_needs_rescaling()) gradients_.remember();
}

void GradientStates::on_zero_grad() {
  forget_reduced();
  for (Entry& entry : entries_) entry.rescale_factor = 1.0;
}

void GradientStates::find_cleared() {
  if (!any_needs_rescaling()) return;
  const std::vector<size_t> replaced = gradients_.replaced();
  const std::vector<int> found = gradients_.forms(replaced);
  for (size_t k = 0; k < replaced.size(); ++k) {
    if (found[k] == Gradients::kNone && !is_set_aside(replaced[k]))
      entries_[replaced[k]].rescale_factor = 1.0;
  }
}

void GradientStates::rescale(size_t parameter) {
  if (!needs_rescaling(parameter)) return;
  gradients_.scale(parameter, std::exchange(entries_[parameter].rescale_factor, 1.0));
  mark_local(parameter);
}

void GradientStates::set_aside(size_t parameter) {
  if (!std::exchange(entries_[parameter].is_set_aside, true)) gradients_.set_aside(parameter);
}

void GradientStates::put_back(size_t parameter) {
  if (std::exchange(entries_[parameter].is_set_aside, false)) gradients_.put_back(parameter);
}

}  // namespace hvd::core
