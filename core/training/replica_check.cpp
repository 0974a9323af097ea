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
}

bool ReplicaComparison::is_due() {
  if (context_.runtime.options().replica_check == ReplicaCheck::kOff || has_warned_) return false;
  was_edited_ = was_edited_ || gradients_.weights_were_edited();
  return routine_.is_due() || (was_edited_ && after_edits_.is_due()) ||
         context_.runtime.join_count() != joins_;
}

void ReplicaComparison::on_step(bool compare) {
  if (const std::string difference = compare ? find_difference() : ""; !difference.empty()) {
    const Options& options = context_.runtime.options();
    // The check stays due, so a step cannot get past it by being tried again.
    if (options.replica_check == ReplicaCheck::kError) fail(ErrorCode::kMismatch, difference);
    if (!std::exchange(has_warned_, true) && warns_) options.warn(difference);
  }
  if (compare) {
    if (routine_.is_due()) routine_.start_gap();
    if (std::exchange(was_edited_, false)) after_edits_.start_gap();
    joins_ = context_.runtime.join_count();
  }
  ++steps_;
  routine_.count_step();
  after_edits_.count_step();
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
  return cat("DistributedOptimizer: the ranks' weights differ before step ", steps_ + 1, ", in parameter '",
             names_[differing[0]], "'",
             differing.size() > 1 ? cat(" and ", differing.size() - 1, " more") : "", ".\n",
             describe_versions(own[differing[0]]),
             "Call broadcast_parameters() and broadcast_optimizer_state() after building the model, after "
             "loading a checkpoint and after join(), and give every rank the same learning rate. If they "
             "are meant to differ, set HVDCPP_CHECK_REPLICAS=off.");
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
