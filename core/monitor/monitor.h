#pragma once

#include <mutex>

#include "core/monitor/timeline.h"
#include "core/monitor/unwrapped_check.h"
#include "core/monitor/usage.h"
#include "core/monitor/watchdog.h"
#include "core/transport/transport.h"

namespace hvd::core {

class DeviceQueue;
class PendingOperations;

/// All that watches the coordinator's work: the watchdog, the timeline, the usage and the check for unwrapped
/// optimizers, and the notes that they exchange with other ranks. Only the driver calls it, except where a
/// method says otherwise.
class Monitor {
 public:
  Monitor(Transport& transport, PendingOperations& pending, DeviceQueue& on_gpu, const Options& options);

  /// These are for any thread.
  bool has_notes() const { return has_notes_; }
  bool is_timing() const { return reports_ || timeline_.is_on(); }
  Timeline& timeline() { return timeline_; }
  Usage& usage() { return usage_; }
  UnwrappedCheck& unwrapped_check() { return unwrapped_check_; }
  /// How many groups of fused operations this rank has run.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }
  const Timeline& timeline() const { return timeline_; }

  void on_progress() { progress_.store(progress() + 1, std::memory_order_relaxed); }
  /// For operations that have just run, or that the negotiator has refused.
  void record(std::span<const Handle> operations, Clock::time_point began, bool has_failed);
  void send_notes();
  /// Call it every few hundredths of a second while anything is open. Throws if the job has stalled for good.
  void check();
  /// The runtime is ending: what is still open goes into the trace as failed.
  void close();

 private:
  void post(Note::Topic topic, int to, std::string text);
  Watchdog::Callbacks watchdog_callbacks();

  Transport& transport_;
  PendingOperations& pending_;
  DeviceQueue& on_gpu_;
  ops::Doorbell& doorbell_;
  const int rank_;
  const bool reports_;
  std::mutex outbox_mutex_;
  std::vector<Note> outbox_;
  std::atomic<bool> has_notes_ = false;
  std::atomic<uint64_t> progress_ = 0;
  uint64_t progress_at_check_ = 0;
  Clock::time_point next_review_;
  Watchdog watchdog_;
  Timeline timeline_;
  Usage usage_;
  UnwrappedCheck unwrapped_check_;
};

}  // namespace hvd::core
