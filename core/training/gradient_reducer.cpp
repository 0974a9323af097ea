#include "core/training/gradient_reducer.h"

#include <algorithm>
#include <numeric>

#include "core/training/buckets.h"

namespace hvd::core {
namespace {

using BucketState = BucketAllreduce::State;
using SendMode = BucketSender::Mode;

std::vector<size_t> chosen_among(Indices parameters, const std::vector<bool>& is_chosen) {
  std::vector<size_t> chosen;
  std::ranges::copy_if(parameters, std::back_inserter(chosen), [&](size_t i) { return is_chosen[i]; });
  return chosen;
}

}  // namespace

GradientReducer::GradientReducer(const TrainingContext& context, int64_t id, std::vector<std::string> names,
                                 std::span<const size_t> sizes, const ReducerOptions& options,
                                 std::unique_ptr<Gradients> gradients)
    : context_(context),
      id_(id),
      prefix_(cat("hvdcpp.optimizer.", id, ".")),
      names_(std::move(names)),
      sizes_(sizes.begin(), sizes.end()),
      options_(options),
      gradients_(std::move(gradients)),
      passes_(options.passes_per_step),
      states_(*gradients_, sizes.size(), options.op),
      edits_(*gradients_),
      loop_check_(context, *gradients_),
      streams_(context.runtime.streams()),
      sender_(context, options_, names_, *gradients_, streams_),
      replicas_(context, id, names_, *gradients_),
      arrivals_(sizes.size()),
      parameters_(sizes.size()),
      joins_(context.runtime.join_count()) {
  make_first_buckets();
}

// NOLINTNEXTLINE(bugprone-exception-escape): better to end than to free gradients that are being written.
GradientReducer::~GradientReducer() {
  for (Bucket& bucket : buckets_) sender_.abandon(bucket.allreduce);
}

void GradientReducer::inherit(const GradientReducer& old, std::span<const int64_t> previous) {
  passes_.inherit(old.passes_);
  loop_check_.inherit(old.loop_check_);
  replicas_.inherit(old.replicas_);
  states_.inherit(old.states_, previous);
}

void GradientReducer::set_owned(Indices parameters) {
  owned_.assign(parameters.begin(), parameters.end());
  // Another optimizer may be told of the next write to a noted gradient.
  loop_check_.on_autograd_write();
  states_.set_owned(parameters);
  gradients_->hook(parameters);
}

/// No bucket may be in flight. Nothing is sent during a pass until the next round has ended.
void GradientReducer::make_buckets(const ArrivalOrder::Agreed& order) {
  buckets_.clear();
  for (const Indices list : {Indices(order.reported), Indices(order.unreported)}) {
    for (auto& members : plan_buckets(list, sizes_, context_.runtime.options().fusion_threshold)) {
      for (const size_t parameter : members) parameters_[parameter] = {.bucket = buckets_.size()};
      buckets_.push_back({.parameters = std::move(members)});
    }
    if (!list.empty()) buckets_.back().is_last = true;
  }
}

/// Until a pass has shown better: from the last parameter to the first, roughly as backward goes.
void GradientReducer::make_first_buckets() {
  std::vector<size_t> backwards(parameters_.size());
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  make_buckets({.unreported = std::move(backwards)});
  arrivals_.forget_plan();
}

/// A rank in join() has missed rounds, so the ranks' buckets may differ, and all start afresh. It has also
/// matched the abandoned all-reduces on behalf of the other ranks.
void GradientReducer::follow_join() {
  const uint64_t joins = context_.runtime.join_count();
  if (joins == joins_) return;
  for (Bucket& bucket : buckets_) sender_.abandon(bucket.allreduce);
  make_first_buckets();
  joins_ = joins;
}

void GradientReducer::begin_pass() {
  loop_check_.on_autograd_write();
  follow_join();
  passes_.begin(/*may_reduce=*/!is_retired_);
  for (Parameter& parameter : parameters_) parameter.reports = Reports::kNone;
  for (Bucket& bucket : buckets_) bucket.missing = bucket.early.size();
}

bool GradientReducer::is_in_flight(size_t parameter) const {
  const Parameter& entry = parameters_.at(parameter);
  return entry.is_early && buckets_[entry.bucket].allreduce.state() == BucketState::kInFlight;
}

void GradientReducer::before_pass() {
  loop_check_.before_pass();
  states_.find_cleared();
}

bool GradientReducer::needs_preparation(size_t parameter) const {
  return (is_in_flight(parameter) && !states_.is_set_aside(parameter)) ||
         states_.needs_rescaling(parameter) || edits_.is_watching();
}

void GradientReducer::before_accumulation(size_t parameter) {
  if (!passes_.is_running()) loop_check_.before_pass();
  if (!needs_preparation(parameter)) return;
  edits_.pause();
  states_.rescale(parameter);
  // Waiting for the bucket instead could deadlock: another rank may send it only when its pass ends.
  if (is_in_flight(parameter)) states_.set_aside(parameter);
}

void GradientReducer::on_ready(size_t parameter) {
  if (!passes_.is_running()) begin_pass();
  streams_.note();
  Parameter& entry = parameters_.at(parameter);
  states_.mark_local(parameter);
  arrivals_.record(parameter);
  entry.reports = entry.reports == Reports::kNone ? Reports::kOnce : Reports::kRepeated;
  Bucket& bucket = buckets_[entry.bucket];
  if (entry.reports == Reports::kRepeated || !entry.is_early || --bucket.missing > 0) return;
  if (passes_.state() != PassTracker::State::kReducing || !gradients_->is_final(parameter)) return;
  if (std::ranges::all_of(states_.forms(bucket.early), [](int form) { return form == Gradients::kDense; })) {
    bucket.allreduce = send(bucket.early, cat("bucket.", entry.bucket), SendMode::kDuringPass);
  }
}

void GradientReducer::prepare_to_send(Indices parameters) {
  streams_.gather();
  for (const size_t parameter : parameters) states_.rescale(parameter);
}

BucketAllreduce GradientReducer::send(Indices parameters, const std::string& what, SendMode mode) {
  prepare_to_send(mode == SendMode::kPlaceholder ? Indices() : parameters);
  return sender_.start(parameters, prefix_ + what, mode);
}

bool GradientReducer::end_pass() {
  if (!passes_.is_running()) return false;
  arrivals_.end_pass();
  replicas_.on_pass(passes_.is_syncing());
  const bool is_due = passes_.end();
  if (!is_due) loop_check_.on_local_pass(owned_);
  return is_due;
}

void GradientReducer::abandon_pass() {
  if (passes_.is_running()) passes_.abandon();
  arrivals_.abandon_pass();
  for (Bucket& bucket : buckets_) {
    if (bucket.allreduce.has_failed()) {
      // It has failed on every rank, so there is nothing left to match.
      sender_.abandon(bucket.allreduce);
      bucket.allreduce = {};
    } else if (bucket.allreduce.state() == BucketState::kInFlight) {
      sender_.abandon(bucket.allreduce);
      passes_.abandon();
    }
  }
  abandon_late();
  for (size_t i = 0; i < parameters_.size(); ++i) states_.put_back(i);
}

void GradientReducer::on_zero_grad() {
  passes_.restart_count();
  states_.on_zero_grad();
  loop_check_.on_zero_grad();
}

void GradientReducer::on_step() {
  passes_.restart_count();
  states_.on_step();
  loop_check_.on_step();
}

bool GradientReducer::needs_round() {
  const auto was_sent = [](const Bucket& bucket) { return bucket.allreduce.state() != BucketState::kIdle; };
  return states_.find_local() || std::ranges::any_of(buckets_, was_sent);
}

void GradientReducer::run_round() {
  passes_.on_round_begin();
  arrivals_.abandon_pass();
  Tally tally = own_tally();
  tally.exchange(context_, prefix_ + "tally");
  if (tally.has(Tally::kKept) && tally.has(Tally::kDiscarded)) loop_check_.on_disagreement();
  run_round(tally);
}

bool GradientReducer::has_late(const Tally& tally) const {
  const std::vector<bool> is_late = find_late(tally);
  return std::find(is_late.begin(), is_late.end(), true) != is_late.end();
}

std::optional<int> GradientReducer::try_round(Tally tally, Term condition) {
  std::vector<bool> is_late = find_late(tally);
  std::vector<size_t> first;
  for (size_t b = 0; first.empty(); ++b) first = chosen_among(buckets_.at(b).parameters, is_late);
  prepare_to_send(first);
  late_.push_back(
      sender_.start(first, std::string(kControlRound), SendMode::kAfterPass, {std::move(condition)}));
  const Handle operation = late_.back().operation;
  try {
    if (!unless_ranks_differ([&] { wait_for_late(); })) {
      abandon_late();
      return std::nullopt;
    }
  } catch (...) {
    if (!operation->is_done()) context_.interrupted = operation;
    throw;
  }
  for (const size_t parameter : first) is_late[parameter] = false;
  tally.set_active_ranks(context_.members.size() - operation->absent);
  complete_round(tally, is_late);
  return tally.active_ranks();
}

void GradientReducer::complete_round(const Tally& tally, const std::vector<bool>& is_late) {
  finish_early_buckets(tally);
  // Already this round uses the new buckets, so a job that restarts sends the same ones as one that goes on.
  if (tally.has(Tally::kReordered)) make_buckets(arrivals_.agree(context_, prefix_ + "order", tally));
  reduce_late(is_late);
  reduce_second_parts(tally);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    states_.put_back(i);
    if (tally.has(i, Tally::kSparseDims) && !tally.has(i, Tally::kDense)) {
      reduce_sparse(i, tally.get(i, Tally::kSparseDims));
    }
  }
  streams_.clear();
  plan_next_pass(tally);
}

Tally GradientReducer::own_tally() {
  follow_join();
  Tally tally(parameters_.size(), buckets_.size());
  for (size_t b = 0; b < buckets_.size(); ++b) {
    const BucketAllreduce& allreduce = buckets_[b].allreduce;
    if (allreduce.state() == BucketState::kInFlight) tally.set(b, Tally::kSent);
    if (allreduce.state() == BucketState::kAbandoned) tally.set(b, Tally::kAbandoned);
  }
  std::vector<size_t> unsent;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].reports == Reports::kRepeated) tally.set(i, Tally::kRepeated);
    if (states_.is_set_aside(i)) tally.set(i, Tally::kSecondPart);
    if (is_in_flight(i)) {
      tally.set(i, Tally::kDense);
    } else if (states_.is_local(i)) {
      unsent.push_back(i);
    }
  }
  const std::vector<int> forms = states_.forms(unsent);
  for (size_t k = 0; k < unsent.size(); ++k) {
    if (forms[k] == Gradients::kDense) tally.set(unsent[k], Tally::kDense);
    if (forms[k] > Gradients::kDense) tally.set(unsent[k], Tally::kSparseDims, forms[k]);
  }
  // A rank that ran no pass for this optimizer has not looked at its gradients yet.
  loop_check_.before_pass();
  tally.set(Tally::kKept, loop_check_.has_kept());
  tally.set(Tally::kDiscarded, loop_check_.has_discarded());
  tally.set(Tally::kReordered, arrivals_.has_changed());
  return tally;
}

/// Sends the buckets that only other ranks sent during the pass, and waits for all that any rank sent then.
void GradientReducer::finish_early_buckets(const Tally& tally) {
  bool mixes_passes = false;
  for (size_t b = 0; b < buckets_.size(); ++b) {
    const bool was_sent = tally.has(b, Tally::kSent);
    const bool was_abandoned = tally.has(b, Tally::kAbandoned);
    mixes_passes = mixes_passes || (was_sent && was_abandoned);
    if (buckets_[b].allreduce.state() != BucketState::kIdle || !(was_sent || was_abandoned)) continue;
    const SendMode mode = was_abandoned ? SendMode::kPlaceholder : SendMode::kAfterPass;
    buckets_[b].allreduce = send(buckets_[b].early, cat("bucket.", b), mode);
  }
  for (Bucket& bucket : buckets_) sender_.wait(bucket.allreduce);
  const bool has_raised = passes_.take_abandoned();
  if (!mixes_passes) return;
  fail(ErrorCode::kMismatch, "backward() raised on ", ranks_where(context_, has_raised).to_string(),
       " but not on the other ranks, and part of that pass is already averaged into their gradients. Drop "
       "this batch on every rank: call zero_grad() and go on with the next.");
}

/// For each parameter, whether it has a dense gradient that no rank has sent during the pass.
std::vector<bool> GradientReducer::find_late(const Tally& tally) const {
  std::vector<bool> is_late(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const bool was_sent = parameters_[i].is_early && tally.has(parameters_[i].bucket, Tally::kSent);
    is_late[i] = tally.has(i, Tally::kDense) && !was_sent;
  }
  return is_late;
}

void GradientReducer::reduce_late(const std::vector<bool>& is_chosen) {
  for (size_t b = 0; b < buckets_.size(); ++b) {
    const std::vector<size_t> chosen = chosen_among(buckets_[b].parameters, is_chosen);
    if (!chosen.empty()) late_.push_back(send(chosen, cat("rest.", b), SendMode::kAfterPass));
  }
  wait_for_late();
}

/// Reduces what autograd has accumulated for a parameter after its bucket was sent.
void GradientReducer::reduce_second_parts(const Tally& tally) {
  std::vector<bool> has_second_part(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    has_second_part[i] = tally.has(i, Tally::kSecondPart);
    if (has_second_part[i]) states_.set_aside(i);
  }
  reduce_late(has_second_part);
}

void GradientReducer::reduce_sparse(size_t parameter, int sparse_dims) {
  const std::string what = cat("sparse.", parameter);
  if (options_.sparse_as_dense) {
    late_.push_back(send({&parameter, 1}, what, SendMode::kAfterPass));
    wait_for_late();
    gradients_->make_sparse(parameter, sparse_dims);
  } else {
    states_.rescale(parameter);
    gradients_->reduce_sparse(parameter, sparse_dims, prefix_ + what);
  }
}

void GradientReducer::wait_for_late() {
  for (BucketAllreduce& allreduce : late_) sender_.wait(allreduce);
  late_.clear();
}

void GradientReducer::abandon_late() {
  for (BucketAllreduce& allreduce : late_) sender_.abandon(allreduce);
  late_.clear();
}

void GradientReducer::plan_next_pass(const Tally& tally) {
  arrivals_.on_round();
  std::vector<size_t> reduced;
  std::vector<size_t> newly_early;
  for (Bucket& bucket : buckets_) {
    bucket.early.clear();
    for (const size_t i : bucket.parameters) {
      if (tally.has(i, Tally::kDense) || tally.has(i, Tally::kSparseDims)) reduced.push_back(i);
      const bool is_early = !bucket.is_last && tally.has(i, Tally::kDense) &&
                            !tally.has(i, Tally::kSparseDims) && !tally.has(i, Tally::kRepeated);
      if (is_early && !parameters_[i].is_early) newly_early.push_back(i);
      if (is_early) bucket.early.push_back(i);
      parameters_[i].is_early = is_early;
      parameters_[i].reports = Reports::kNone;
    }
  }
  states_.on_round(reduced, tally.active_ranks(), context_.members.size());
  loop_check_.on_round(reduced);
  sender_.end_round();
  if (!newly_early.empty()) gradients_->guard(newly_early);
}

void GradientReducer::watch_for_edits() {
  std::vector<size_t> all(parameters_.size());
  std::iota(all.begin(), all.end(), 0);
  gradients_->guard(all);
  edits_.start();
}

void GradientReducer::retire() {
  is_retired_ = true;
  abandon_pass();
}

}  // namespace hvd::core
