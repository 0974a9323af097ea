#include "core/training/gradient_reducer.h"

#include <algorithm>
#include <numeric>

#include "core/training/buckets.h"

namespace hvd::core {
namespace {

constexpr size_t kBucketBytes = size_t{25} << 20;

}  // namespace

/// What a rank has to say in a round and, after the poll, what any rank said.
class GradientReducer::Tally {
 public:
  enum OfParameter : size_t { kDense, kSparseDims, kRepeated, kSecondPart, kParameterFields };
  enum OfBucket : size_t { kSent, kStale, kBucketFields };

  Tally(size_t parameters, size_t buckets)
      : bucket_base_(parameters * kParameterFields), votes_(bucket_base_ + buckets * kBucketFields) {}

  void set(size_t parameter, OfParameter field, int value) { votes_[at(parameter, field)] = value; }
  void set(size_t bucket, OfBucket field, int value) { votes_[at(bucket, field)] = value; }
  uint8_t get(size_t parameter, OfParameter field) const { return votes_[at(parameter, field)]; }
  bool has(size_t parameter, OfParameter field) const { return get(parameter, field) != 0; }
  bool has(size_t bucket, OfBucket field) const { return votes_[at(bucket, field)] != 0; }

  void collect(const Poll& poll, std::string name) {
    voters_ = poll.take_highest(std::move(name), std::span(votes_));
  }
  int voters() const { return voters_; }

 private:
  static size_t at(size_t parameter, OfParameter field) { return parameter * kParameterFields + field; }
  size_t at(size_t bucket, OfBucket field) const { return bucket_base_ + bucket * kBucketFields + field; }

  size_t bucket_base_;
  std::vector<uint8_t> votes_;
  int voters_ = 0;
};

GradientReducer::GradientReducer(Poll poll, int64_t id, std::span<const size_t> sizes, ReducerOptions options,
                                 std::unique_ptr<Gradients> gradients)
    : poll_(std::move(poll)),
      id_(id),
      prefix_(cat("hvdcpp.optimizer.", id, ".")),
      options_(options),
      gradients_(std::move(gradients)),
      streams_(poll_.runtime().streams()),
      replicas_(poll_, *gradients_),
      parameters_(sizes.size(), {.unreduced = true}),
      all_(sizes.size()) {
  std::iota(all_.begin(), all_.end(), 0);
  for (auto& members :
       plan_buckets(sizes, std::min(kBucketBytes, poll_.runtime().options().fusion_threshold))) {
    for (const size_t parameter : members) parameters_[parameter].bucket = buckets_.size();
    buckets_.push_back({.parameters = std::move(members)});
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): better to end than to free gradients that are being written.
GradientReducer::~GradientReducer() {
  for (const Bucket& bucket : buckets_) {
    if (bucket.flight) give_up(*bucket.flight);
  }
}

void GradientReducer::inherit(const GradientReducer& old, std::span<const int64_t> previous) {
  passes_ = old.passes_;
  replicas_.inherit(old.replicas_);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (previous[i] < 0) continue;
    const Parameter& before = old.parameters_.at(previous[i]);
    parameters_[i].carry = before.carry;
    parameters_[i].unreduced = before.unreduced;
    parameters_[i].reduced_this_step = before.reduced_this_step;
    if (before.carry != 1.0) gradients_->guard({&i, 1});
  }
}

void GradientReducer::on_zero_grad() {
  passes_ = 0;
  for (Parameter& parameter : parameters_) {
    parameter.carry = 1.0;
    parameter.reduced_this_step = false;
  }
}

void GradientReducer::begin_pass() {
  in_pass_ = true;
  pass_reduces_ = syncing_ && !retired_ && passes_ + 1 >= options_.passes_per_step;
  // A rank in join() has missed rounds, so the ranks' plans may differ. The next round makes a common one.
  if (poll_.runtime().join_count() != joins_at_plan_) {
    for (Parameter& parameter : parameters_) parameter.early = false;
    for (Bucket& bucket : buckets_) bucket.early.clear();
  }
  for (Parameter& parameter : parameters_) parameter.arrivals = 0;
  for (Bucket& bucket : buckets_) bucket.missing = bucket.early.size();
}

bool GradientReducer::is_in_flight(const Parameter& parameter) const {
  const std::optional<Flight>& flight = buckets_[parameter.bucket].flight;
  return parameter.early && flight && flight->loan;
}

bool GradientReducer::needs_preparation(size_t parameter) const {
  const Parameter& state = parameters_.at(parameter);
  return watched_checksum_ || state.carry != 1.0 || (is_in_flight(state) && !state.aside);
}

void GradientReducer::before_accumulation(size_t parameter) {
  edited_ = was_edited();
  watched_checksum_.reset();
  apply_carry(parameter);
  // Waiting for the bucket instead could deadlock: another rank may send it only when its pass ends.
  if (is_in_flight(parameters_[parameter])) set_aside(parameter);
}

void GradientReducer::apply_carry(size_t parameter) {
  Parameter& state = parameters_.at(parameter);
  if (state.carry == 1.0) return;
  gradients_->scale(parameter, std::exchange(state.carry, 1.0));
  state.unreduced = true;
}

void GradientReducer::set_aside(size_t parameter) {
  if (!std::exchange(parameters_[parameter].aside, true)) gradients_->set_aside(parameter);
}

void GradientReducer::on_ready(size_t parameter) {
  if (!in_pass_) begin_pass();
  streams_.note();
  Parameter& state = parameters_.at(parameter);
  state.unreduced = true;
  state.arrivals = std::min(state.arrivals + 1, 2);
  Bucket& bucket = buckets_[state.bucket];
  if (state.arrivals > 1 || !state.early || --bucket.missing > 0 || !pass_reduces_ || abandoned_) return;
  if (!gradients_->is_final(parameter)) return;
  const std::vector<int> forms = gradients_->forms(bucket.early);
  if (std::ranges::all_of(forms, [](int form) { return form == Gradients::kDense; })) {
    bucket.flight = send(bucket.early, cat("bucket.", state.bucket), Schedule::kOnSpareCore);
  }
}

bool GradientReducer::end_pass() {
  if (!std::exchange(in_pass_, false)) return false;
  // Every pass from the Nth on reduces: what an epoch leaves over must not shift the next one's windows.
  passes_ = std::min(passes_ + 1, options_.passes_per_step);
  return pass_reduces_;
}

void GradientReducer::abandon_pass() {
  if (std::exchange(in_pass_, false)) abandoned_ = true;
  for (Bucket& bucket : buckets_) {
    if (bucket.flight && bucket.flight->operation->is_done() && bucket.flight->operation->error) {
      poll_.runtime().detach(*bucket.flight->operation);
      bucket.flight.reset();
    }
    if (!bucket.flight || !bucket.flight->loan) continue;
    give_up(*bucket.flight);
    bucket.flight->loan.reset();
    abandoned_ = true;
    joins_at_abandon_ = poll_.runtime().join_count();
  }
  for (const Flight& flight : late_) give_up(flight);
  late_.clear();
  for (const size_t parameter : all_) {
    if (std::exchange(parameters_[parameter].aside, false)) gradients_->put_back(parameter);
  }
}

bool GradientReducer::has_unreduced() {
  // A new tensor may hold local values or be derived from the reduced ones, and only an average is right for
  // both.
  for (const size_t i : options_.op == ReduceOp::kAverage ? gradients_->replaced() : std::vector<size_t>()) {
    if (parameters_.at(i).carry == 1.0) parameters_[i].unreduced = true;
  }
  std::vector<size_t> idle;
  for (const size_t i : all_) {
    if (parameters_[i].unreduced || !parameters_[i].reduced_this_step) idle.push_back(i);
  }
  const std::vector<int> forms = idle.empty() ? std::vector<int>() : gradients_->forms(idle);
  bool found = false;
  for (size_t k = 0; k < idle.size(); ++k) {
    Parameter& state = parameters_[idle[k]];
    // Averaging an average again changes nothing, but summing a sum does.
    state.unreduced = forms[k] != Gradients::kNone &&
                      (state.unreduced || state.carry == 1.0 || !gradients_->is_remembered(idle[k]));
    if (state.unreduced) state.carry = 1.0;
    found = found || state.unreduced;
  }
  return found ||
         std::ranges::any_of(buckets_, [](const Bucket& bucket) { return bucket.flight.has_value(); });
}

GradientReducer::Flight GradientReducer::send(Indices parameters, const std::string& what, Schedule schedule,
                                              bool blank) {
  streams_.gather();
  if (!blank) std::ranges::for_each(parameters, [&](size_t parameter) { apply_carry(parameter); });
  std::unique_ptr<Loan> loan = gradients_->lend(parameters, in_pass_);
  std::vector<std::string> labels;
  if (poll_.runtime().has_timeline()) {
    for (const size_t parameter : parameters) labels.push_back(gradients_->name_of(parameter));
  }
  Handle operation = poll_.runtime().submit({.inputs = loan->tensors(),
                                             .name = prefix_ + what,
                                             .set = poll_.set(),
                                             .op = options_.op,
                                             .prescale = 1.0 / options_.predivide,
                                             .postscale = options_.predivide,
                                             .fusable = false,
                                             .detached = blank,
                                             .mixes_devices = true,
                                             .compression = options_.compression,
                                             .labels = std::move(labels)},
                                            schedule);
  return {std::move(operation), blank ? nullptr : std::move(loan)};
}

void GradientReducer::land(Flight& flight) {
  poll_.wait(*flight.operation);
  if (flight.loan) flight.loan->settle();
  streams_.release(*flight.operation);
}

void GradientReducer::give_up(const Flight& flight) {
  poll_.runtime().detach(*flight.operation);
  streams_.release(*flight.operation);
}

GradientReducer::Tally GradientReducer::vote() {
  Tally tally(parameters_.size(), buckets_.size());
  for (size_t b = 0; b < buckets_.size(); ++b) {
    std::optional<Flight>& flight = buckets_[b].flight;
    // A join() has served it, so no rank owes its counterpart any more.
    if (flight && !flight->loan && poll_.runtime().join_count() != joins_at_abandon_) flight.reset();
    if (flight) tally.set(b, flight->loan ? Tally::kSent : Tally::kStale, 1);
  }
  std::vector<size_t> used;
  for (const size_t i : all_) {
    const Parameter& state = parameters_[i];
    tally.set(i, Tally::kRepeated, state.arrivals / 2);
    tally.set(i, Tally::kSecondPart, state.aside ? 1 : 0);
    if (is_in_flight(state)) {
      tally.set(i, Tally::kDense, 1);
    } else if (state.unreduced) {
      used.push_back(i);
    }
  }
  const std::vector<int> forms = gradients_->forms(used);
  for (size_t k = 0; k < used.size(); ++k) {
    if (forms[k] == Gradients::kDense) tally.set(used[k], Tally::kDense, 1);
    if (forms[k] > Gradients::kDense) tally.set(used[k], Tally::kSparseDims, forms[k]);
  }
  tally.collect(poll_, prefix_ + "tally");
  return tally;
}

/// Sends the buckets that only other ranks have sent so far, and waits for all that left early.
void GradientReducer::match_early_buckets(const Tally& tally) {
  bool spoiled = false;
  for (size_t b = 0; b < buckets_.size(); ++b) {
    const bool sent = tally.has(b, Tally::kSent);
    const bool stale = tally.has(b, Tally::kStale);
    spoiled = spoiled || (sent && stale);
    if (buckets_[b].flight || !(sent || stale)) continue;
    buckets_[b].flight = send(buckets_[b].early, cat("bucket.", b), Schedule::kOnWait, /*blank=*/stale);
  }
  for (Bucket& bucket : buckets_) {
    if (bucket.flight) land(*bucket.flight);
    bucket.flight.reset();
  }
  const bool abandoned = std::exchange(abandoned_, false);
  if (!spoiled) return;
  fail(ErrorCode::kMismatch, "backward() raised on ", poll_.who(abandoned).to_string(),
       " but not on the other ranks, and part of that pass is already averaged into their gradients. Drop "
       "this "
       "batch on every rank: call zero_grad() and go on with the next.");
}

/// Reduces the dense gradients that no early bucket held or, in `second_parts`, what came after theirs left.
void GradientReducer::send_late(const Tally& tally, bool second_parts) {
  std::vector<size_t> chosen;
  for (size_t b = 0; b < buckets_.size(); ++b, chosen.clear()) {
    for (const size_t i : buckets_[b].parameters) {
      const bool has_left = parameters_[i].early && tally.has(b, Tally::kSent);
      if (second_parts ? tally.has(i, Tally::kSecondPart) : tally.has(i, Tally::kDense) && !has_left) {
        chosen.push_back(i);
        if (second_parts) set_aside(i);
      }
    }
    if (!chosen.empty()) late_.push_back(send(chosen, cat("rest.", b), Schedule::kOnWait));
  }
  for (Flight& flight : late_) land(flight);
  late_.clear();
}

void GradientReducer::run_round() {
  in_pass_ = false;
  const Tally tally = vote();
  match_early_buckets(tally);
  send_late(tally, /*second_parts=*/false);
  send_late(tally, /*second_parts=*/true);
  for (const size_t i : all_) {
    if (std::exchange(parameters_[i].aside, false)) gradients_->put_back(i);
    if (tally.has(i, Tally::kDense) || !tally.has(i, Tally::kSparseDims)) continue;
    apply_carry(i);
    gradients_->reduce_sparse(i, tally.get(i, Tally::kSparseDims), cat(prefix_, "sparse.", i));
  }
  streams_.clear();
  plan_next_pass(tally);
}

void GradientReducer::plan_next_pass(const Tally& tally) {
  // Each voter will add the reduced gradient again; ranks in join() will not.
  double carry = 1.0;
  if (options_.op == ReduceOp::kAverage) carry = static_cast<double>(poll_.size()) / tally.voters();
  if (options_.op == ReduceOp::kSum) carry = 1.0 / tally.voters();

  joins_at_plan_ = poll_.runtime().join_count();
  std::vector<size_t> newly_early;
  for (Bucket& bucket : buckets_) {
    bucket.early.clear();
    for (const size_t i : bucket.parameters) {
      Parameter& state = parameters_[i];
      if (tally.has(i, Tally::kDense) || tally.has(i, Tally::kSparseDims)) {
        state.carry = carry;
        state.reduced_this_step = true;
      }
      // The last bucket is ready only when the pass ends, so it could gain nothing for its guards.
      const bool early = &bucket != &buckets_.back() && tally.has(i, Tally::kDense) &&
                         !tally.has(i, Tally::kSparseDims) && !tally.has(i, Tally::kRepeated);
      if (early && !state.early) newly_early.push_back(i);
      if (early) bucket.early.push_back(i);
      state.early = early;
      state.unreduced = false;
      state.arrivals = 0;
    }
  }
  if (!newly_early.empty()) gradients_->guard(newly_early);
  if (carry != 1.0) gradients_->guard(all_);
}

void GradientReducer::retire() {
  retired_ = true;
  abandon_pass();
}

void GradientReducer::on_step() {
  passes_ = 0;
  for (Parameter& parameter : parameters_) parameter.reduced_this_step = false;
  if (std::ranges::any_of(parameters_, [](const Parameter& p) { return p.carry != 1.0; }))
    gradients_->remember();
}

void GradientReducer::watch_for_edits() {
  gradients_->guard(all_);
  watched_checksum_ = gradients_->checksum();
}

bool GradientReducer::was_edited() {
  return edited_ || (watched_checksum_ && *watched_checksum_ != gradients_->checksum());
}

void GradientReducer::stop_watching() {
  watched_checksum_.reset();
  edited_ = false;
}

}  // namespace hvd::core
