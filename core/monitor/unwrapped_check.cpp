#include "core/monitor/unwrapped_check.h"

#include <algorithm>
#include <utility>

namespace hvd::core {
namespace {

/// Bounds the memory in a job where one rank trains alone for good.
constexpr size_t kMostUnmatched = 1024;

}  // namespace

Duration UnwrappedCheck::patience(const Options& options) {
  Duration patience = std::chrono::seconds(2);
  for (const Duration limit : {options.stall_warning, options.stall_shutdown}) {
    if (limit > Duration::zero()) patience = std::min<Duration>(patience, limit / 4);
  }
  return patience;
}

void UnwrappedCheck::share(const UnwrappedWeights& weights) {
  std::string text;
  wire::Writer out(text);
  out.text(weights.key);
  out.text(weights.parameter);
  out.number(weights.checksum);
  post_((rank_ + 1) % size_, std::move(text));
  const std::scoped_lock lock(mutex_);
  match(weights, own_, heard_);
}

std::string UnwrappedCheck::compare(const UnwrappedWeights& weights, Duration patience) {
  share(weights);
  std::unique_lock lock(mutex_);
  const auto is_settled = [&] {
    return differing_parameter_ || std::ranges::find(own_, weights.key, &UnwrappedWeights::key) == own_.end();
  };
  if (is_patient_ && !has_heard_.wait_for(lock, patience, is_settled)) is_patient_ = false;
  lock.unlock();
  return take_warning();
}

void UnwrappedCheck::hear(const Note& note) {
  wire::Reader in(note.text);
  UnwrappedWeights weights{std::string(in.text()), std::string(in.text()), in.number()};
  const std::scoped_lock lock(mutex_);
  match(std::move(weights), heard_, own_);
  has_heard_.notify_all();
}

void UnwrappedCheck::match(UnwrappedWeights weights, std::deque<UnwrappedWeights>& same_side,
                           std::deque<UnwrappedWeights>& other_side) {
  const auto counterpart = std::ranges::find(other_side, weights.key, &UnwrappedWeights::key);
  if (counterpart == other_side.end()) {
    if (same_side.size() == kMostUnmatched) same_side.pop_front();
    same_side.push_back(std::move(weights));
    return;
  }
  if (counterpart->checksum != weights.checksum && !differing_parameter_) {
    differing_parameter_ = std::move(weights.parameter);
  }
  other_side.erase(counterpart);
}

std::string UnwrappedCheck::take_warning() {
  const std::scoped_lock lock(mutex_);
  if (!differing_parameter_ || std::exchange(has_warned_, true)) return "";
  return cat("the weights of rank ", previous_rank(), " and rank ", rank_,
             " have drifted apart since broadcast_parameters(), because the optimizer that updates '",
             *differing_parameter_,
             "' is not a DistributedOptimizer. Each rank trains a model of its own. Wrap the optimizer in "
             "DistributedOptimizer, or set HVDCPP_CHECK_REPLICAS=off if the weights are meant to differ.");
}

}  // namespace hvd::core
