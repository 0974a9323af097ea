#include "core/monitor/usage.h"

namespace hvd::core {

void Usage::add_wait(const Operation& operation, Clock::time_point since) {
  const std::scoped_lock lock(mutex_);
  totals_.blocked += Clock::now() - since;
  if (operation.last_rank >= 0 && operation.began > since) {
    totals_.awaited[operation.last_rank] += operation.began - since;
  }
}

void Usage::add_transfer(std::span<const Handle> operations, Clock::time_point began) {
  const std::scoped_lock lock(mutex_);
  totals_.in_transfer += Clock::now() - began;
  for (const Handle& operation : operations) totals_.bytes += operation ? operation->size_bytes() : 0;
}

void Usage::restart() {
  const std::scoped_lock lock(mutex_);
  totals_ = {};
}

std::string Usage::summary() {
  constexpr size_t kMostRanks = 8;
  const std::scoped_lock lock(mutex_);
  std::string text = cat(Duration(Clock::now() - totals_.start).count(), " ", totals_.blocked.count(), " ",
                         totals_.in_transfer.count(), " ", totals_.bytes);
  std::vector<std::pair<int, Duration>> awaited(totals_.awaited.begin(), totals_.awaited.end());
  std::ranges::sort(awaited, std::greater(), &std::pair<int, Duration>::second);
  awaited.resize(std::min(awaited.size(), kMostRanks));
  for (const auto& [rank, time] : awaited) text += cat(" ", rank, " ", time.count());
  return text;
}

}  // namespace hvd::core
