#pragma once

#include <deque>

#include "core/engine/executor.h"
#include "core/monitor/watchdog.h"
#include "ops/cuda/gpu.h"

namespace hvd::core {

/// The collectives that are queued on the GPU and have not been seen to end. Their operations are done as far
/// as the host goes, so the watchdog finds them here. Only the driver calls it, and only `update` calls CUDA.
class DeviceQueue {
 public:
  using SharedEvent = std::shared_ptr<const ops::cuda::Event>;

  /// Fused tasks count as one collective, which ends at `finished`. Besides their inputs it waits for
  /// `awaited`, which may be null.
  void add(std::span<const Task> tasks, const SetContext& set, SharedEvent awaited, SharedEvent finished);
  /// Asks the GPU how far it has come. The kernels of a rank that aborts can end those of its peers, with
  /// wrong results and no error. So collectives that have ended stay here if `check_peers` then throws.
  void update(const ops::Check& check_peers);
  /// Until the next `update`, `age` finds nothing. The GPU cannot be asked while a launch is blocked, and the
  /// operation of that launch is still open, so the watchdog sees it instead.
  void mark_outdated() { is_outdated_ = true; }
  void clear() { entries_.clear(); }

  bool empty() const { return entries_.empty(); }
  /// Whether the first collective has its inputs, and so waits for no kernel of the application.
  bool has_started() const { return !empty() && entries_.front().inputs.empty(); }
  /// Whether that collective is queued, and the GPU is still busy with earlier work.
  bool is_behind(const Key& key) const;
  /// When a collective was last seen to have ended.
  Clock::time_point last_progress() const { return last_progress_; }

  /// Adds `elapsed` to the time for which the first collective has been the first, and returns it. So a GPU
  /// that is far behind the host, but gets on, is never overdue.
  std::optional<Overdue> age(Duration elapsed);

 private:
  struct Entry {
    Key key;
    RankSet members;
    Duration time_limit{};
    /// The points of the application's streams that it waits for, less those seen to have passed.
    std::vector<SharedEvent> inputs;
    SharedEvent finished;
    std::optional<Duration> waited;
  };

  std::deque<Entry> entries_;
  Clock::time_point last_progress_;
  bool is_outdated_ = false;
};

}  // namespace hvd::core
