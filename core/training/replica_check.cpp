#include "core/training/replica_check.h"

#include <limits>

#include "ops/cpu/checksum.h"

namespace hvd::core {
namespace {

constexpr int64_t kNoChecksum = std::numeric_limits<int64_t>::min();
constexpr size_t kVersionsShown = 4;

}  // namespace

void ReplicaComparison::inherit(const ReplicaComparison& old) {
  steps_ = old.steps_;
  has_warned_ = old.has_warned_;
  hyperparameters_parted_ = old.hyperparameters_parted_;
  most_passes_in_a_step_ = old.most_passes_in_a_step_;
  has_warned_in_pass_ = old.has_warned_in_pass_;
}

bool ReplicaComparison::is_on() const {
  return context_.runtime.options().replica_check != ReplicaCheck::kOff && !has_warned_;
}

bool ReplicaComparison::is_due() {
  if (!is_on()) return false;
  was_edited_ = was_edited_ || gradients_.weights_were_edited();
  return routine_.is_due() || (was_edited_ && after_edits_.is_due()) ||
         context_.runtime.join_count() != joins_;
}

int64_t ReplicaComparison::hyperparameters() {
  if (context_.runtime.options().replica_check == ReplicaCheck::kOff) return 0;
  return static_cast<int64_t>(gradients_.hyperparameters() >> 1);
}

void ReplicaComparison::on_step(Findings findings, bool in_closure) {
  if (findings.compare) {
    compare_for_step(cat("before step ", steps_ + 1), /*is_provisional=*/in_closure);
    if (routine_.is_due()) routine_.start_gap();
    if (std::exchange(was_edited_, false)) after_edits_.start_gap();
    joins_ = context_.runtime.join_count();
  }
  ++steps_;
  routine_.count_step();
  after_edits_.count_step();
  most_passes_in_a_step_ = std::max(most_passes_in_a_step_, std::exchange(passes_since_step_, 0));
  thread_ = std::this_thread::get_id();
  if (!findings.hyperparameters_differ || hyperparameters_parted_ != 0) return;
  hyperparameters_parted_ = steps_;
  routine_ = {};
  context_.warnings.push_back(
      cat("DistributedOptimizer: the ranks' learning rates or other hyperparameters differ in step ", steps_,
          ". Step the scheduler equally often on every rank, and all-reduce the metric that "
          "ReduceLROnPlateau is given."));
}

void ReplicaComparison::after_closures() try {
  if (std::exchange(differed_in_closure_, false)) compare_for_step("after step()", /*is_provisional=*/false);
} catch (...) {
  routine_ = {};
  throw;
}

void ReplicaComparison::compare_for_step(const std::string& when, bool is_provisional) {
  const std::string difference = find_difference();
  differed_in_closure_ = is_provisional && !difference.empty();
  if (is_provisional || difference.empty()) return;
  const std::string text = cat(
      "DistributedOptimizer: the ranks' weights differ ", when, ", ", difference,
      hyperparameters_parted_ == 0 ? ""
                                   : cat("Their learning rates or other hyperparameters differed in step ",
                                         hyperparameters_parted_, ". "),
      "Call broadcast_parameters() and broadcast_optimizer_state() after building the model, after "
      "loading a checkpoint and after join(), and give every rank the same learning rate. If they "
      "are meant to differ, set HVDCPP_CHECK_REPLICAS=off.");
  const Options& options = context_.runtime.options();
  // The check stays due, so a step cannot get past it by being tried again.
  if (options.replica_check == ReplicaCheck::kError) fail(ErrorCode::kMismatch, text);
  if (!std::exchange(has_warned_, true) && warns_) options.warn(text);
}

void ReplicaComparison::on_pass(bool is_syncing) {
  ++passes_since_step_;
  in_passes_.count_step();
  may_compare_in_pass_ = std::exchange(was_syncing_, is_syncing) && is_syncing;
}

bool ReplicaComparison::is_due_in_pass() const {
  const bool misses_step = passes_since_step_ > std::max<int64_t>(1, 2 * most_passes_in_a_step_);
  return misses_step && may_compare_in_pass_ && in_passes_.is_due() && !has_warned_in_pass_ && is_on();
}

void ReplicaComparison::compare_in_pass() {
  in_passes_.start_gap();
  const std::string difference = find_difference();
  if (difference.empty() || std::exchange(has_warned_in_pass_, true)) return;
  context_.warnings.push_back(cat(
      "DistributedOptimizer: the ranks' weights differ after backward passes with no step(), ", difference,
      "A gradient hook sees this rank's own gradient, so update the weights after backward() and not in "
      "a hook. Call broadcast_parameters() after building the model. If the weights are meant to differ, "
      "set HVDCPP_CHECK_REPLICAS=off."));
}

void ReplicaComparison::record_final_weights() noexcept try {
  if (!is_on() || has_warned_in_pass_ || (steps_ == 0 && passes_since_step_ == 0)) return;
  if (!context_.runtime.is_running() || !gradients_.ends_in_good_order()) return;
  // After training, one rank may well load its best checkpoint.
  if (steps_ > 0 && gradients_.weights_were_edited()) return;
  const std::unique_ptr<Loan> weights = gradients_.lend_weights();
  if (!weights) return;
  uint64_t sum = 0;
  size_t bytes = 0;
  for (const Tensor& tensor : weights->tensors()) {
    sum = ops::cpu::checksum(tensor, sum);
    bytes += tensor.size_bytes();
  }
  // The size keeps apart ranks that have since moved the model to another dtype or device.
  const std::string progress = steps_ > 0 ? cat("step ", steps_) : cat("pass ", passes_since_step_);
  context_.runtime.compare_on_leaving(
      {cat("optimizer ", id_, " after ", progress, ", ", bytes, " bytes compared"), cat(sum)});
} catch (...) {  // The program is ending, and a check that cannot run must not change how.
}

std::string ReplicaComparison::find_difference() {
  const std::unique_ptr<Loan> weights = gradients_.lend_weights();
  if (!weights) return "";
  std::vector<int64_t> own;
  // The all-reduce keeps the highest value, so each checksum also travels negated to give the lowest.
  std::vector<int64_t> extremes;
  for (const Tensor& tensor : weights->tensors()) {
    own.push_back(static_cast<int64_t>(ops::cpu::checksum(tensor) >> 1));
    extremes.insert(extremes.end(), {own.back(), -own.back()});
  }
  allreduce_max(context_, "hvdcpp.replicas", std::span(extremes));
  std::vector<size_t> differing;
  for (size_t i = 0; i < own.size(); ++i) {
    if (extremes[2 * i] != -extremes[2 * i + 1]) differing.push_back(i);
  }
  if (differing.empty()) return "";
  return cat("in parameter '", names_[differing[0]], "'",
             differing.size() > 1 ? cat(" and ", differing.size() - 1, " more") : "", ".\n",
             describe_versions(own[differing[0]]));
}

/// A line for each group of ranks that have the same checksum.
std::string ReplicaComparison::describe_versions(int64_t checksum) {
  const int rank = context_.runtime.placement().rank;
  const std::vector<int> ranks = context_.members.to_vector();
  std::vector<int64_t> checksums(ranks.size(), kNoChecksum);
  checksums[context_.members.position_of(rank)] = checksum;
  allreduce_max(context_, "hvdcpp.replicas.who", std::span(checksums));

  std::vector<int64_t> versions;
  std::vector<RankSet> holders;
  for (size_t member = 0; member < ranks.size(); ++member) {
    if (checksums[member] == kNoChecksum) continue;
    const auto known = static_cast<size_t>(std::ranges::find(versions, checksums[member]) - versions.begin());
    if (known == versions.size() && known <= kVersionsShown) {
      versions.push_back(checksums[member]);
      holders.emplace_back();
    }
    holders[std::min(known, kVersionsShown)].add(ranks[member]);
  }
  warns_ = holders[0].first() == rank;
  std::string lines;
  for (size_t i = 0; i < holders.size(); ++i) {
    lines += cat("  ", holders[i].to_string(), ": ",
                 i < kVersionsShown ? cat("version ", i + 1) : "further versions", "\n");
  }
  return lines;
}

}  // namespace hvd::core
