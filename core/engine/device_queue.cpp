#include "core/engine/device_queue.h"

#include <algorithm>

#include "core/engine/streams.h"

namespace hvd::core {

void DeviceQueue::add(std::span<const Task> tasks, const SetContext& set, SharedEvent awaited,
                      SharedEvent finished) {
  Entry entry{.key = tasks[0].decision->key, .members = set.members, .finished = std::move(finished)};
  for (const Task& task : tasks) {
    if (task.operation == nullptr || !task.operation->events) continue;
    entry.inputs.push_back(task.operation->events->ready);
    const Duration limit = task.operation->time_limit;
    if (limit > Duration() && (entry.time_limit == Duration() || limit < entry.time_limit))
      entry.time_limit = limit;
  }
  if (awaited) entry.inputs.push_back(std::move(awaited));
  entries_.push_back(std::move(entry));
}

void DeviceQueue::update(const ops::Check& check_peers) {
  is_outdated_ = false;
  if (entries_.empty()) return;
  // They end in order, so a few queries serve any number of them.
  const auto first_open =
      std::ranges::partition_point(entries_, [](const Entry& entry) { return entry.finished->has_passed(); });
  if (first_open != entries_.begin()) {
    check_peers();
    last_progress_ = Clock::now();
  }
  entries_.erase(entries_.begin(), first_open);
  if (entries_.empty()) return;
  std::vector<SharedEvent>& inputs = entries_.front().inputs;
  while (!inputs.empty() && inputs.back()->has_passed()) inputs.pop_back();
}

bool DeviceQueue::is_behind(const Key& key) const {
  const auto entry = std::ranges::find(entries_, key, &Entry::key);
  return entry != entries_.end() && (entry != entries_.begin() || !has_started());
}

std::optional<Overdue> DeviceQueue::age(Duration elapsed) {
  if (entries_.empty() || is_outdated_) return std::nullopt;
  Entry& first = entries_.front();
  // Some of the first `elapsed` may have passed before it became the first.
  first.waited = first.waited ? *first.waited + elapsed : Duration();
  return Overdue{first.key, *first.waited, first.members, first.time_limit, /*is_on_gpu=*/true};
}

}  // namespace hvd::core
