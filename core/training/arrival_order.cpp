#include "core/training/arrival_order.h"

#include <algorithm>
#include <functional>

namespace hvd::core {

void ArrivalOrder::end_pass() {
  // How the reports of several threads interleave is a matter of timing.
  if (has_several_threads_) std::ranges::sort(running_, std::greater());
  latest_.swap(running_);
  abandon_pass();
}

void ArrivalOrder::abandon_pass() {
  running_.clear();
  has_several_threads_ = false;
}

void ArrivalOrder::on_round() {
  if (!latest_.empty()) previous_.swap(latest_);
  latest_.clear();
}

ArrivalOrder::Agreed ArrivalOrder::agree(const TrainingContext& context, std::string name,
                                         const Tally& tally) {
  std::vector<int64_t> places(parameters_);
  int64_t place = 0;
  for (const size_t parameter : latest_) places[parameter] = ++place;
  allreduce_max(context, std::move(name), std::span(places));
  if (!latest_.empty()) planned_ = latest_;

  Agreed agreed;
  for (size_t i = parameters_; i-- > 0;) {
    (places[i] > 0 && tally.has(i, Tally::kDense) ? agreed.reported : agreed.unreported).push_back(i);
  }
  std::ranges::stable_sort(agreed.reported, {}, [&](size_t parameter) { return places[parameter]; });
  return agreed;
}

}  // namespace hvd::core
