#pragma once

#include <map>

#include "core/engine/device_executor.h"
#include "core/engine/driver_seat.h"
#include "core/engine/fast_path.h"
#include "core/engine/pending_operations.h"
#include "core/engine/shutdown.h"
#include "core/monitor/monitor.h"

namespace hvd::core {

/// The work of the thread in the driver's seat: it announces this rank's operations, takes the job's
/// decisions in order and runs each. Only that thread calls it, except where a method says otherwise.
///
/// Any exception in that work ends the runtime, since the other ranks are then out of step with this one.
class Driver {
 public:
  Driver(Transport& transport, PendingOperations& pending, DriverSeat& seat, Streams& streams,
         const Options& options);

  /// These three are for any thread.
  Monitor& monitor() { return monitor_; }
  Shutdown& shutdown() { return shutdown_; }
  bool uses_nccl() const { return device_.needs_watching(); }

  /// For any thread, once the runtime has shut down.
  bool has_lost_gpu_results() const { return device_.has_lost_results(); }

  /// Works until the operation is done, or for about one check interval. Throws only what `interrupt` does.
  /// `has_spun`: the caller has waited long already, so it goes to sleep without spinning first.
  void run_for(Operation& operation, const Check& interrupt, bool has_spun);
  /// Does all that can be done without waiting for another rank to submit.
  void run_until_idle();

  /// Whether this rank has something to send.
  bool has_outgoing() const { return pending_.has_announcements() || monitor_.has_notes(); }
  bool has_work() { return has_outgoing() || transport_.has_news(); }
  /// Whether a driver is needed at intervals, even if no message comes: to notice a dead peer or a stall, or
  /// to flush the timeline.
  bool needs_checks() const {
    return pending_.open_count() > 0 || device_.needs_watching() || monitor_.timeline().has_unflushed() ||
           transport_.has_unsent();
  }

 private:
  /// Returns false if there was nothing to run. `awaited` is the operation of the caller that drives.
  bool step(Operation* awaited = nullptr);
  bool run_on_fast_path(Operation& operation);
  void run(const FusedDecisions& decisions);
  void start_operations(const FusedDecisions& decisions, std::optional<Clock::time_point> began);
  const SetContext* context_of(const Decision& decision);
  void check_health();
  void check_in_transfer();

  Transport& transport_;
  PendingOperations& pending_;
  DriverSeat& seat_;
  ops::Waiter& waiter_;
  const int rank_;
  const Options& options_;
  std::map<int, SetContext> sets_;
  DeviceExecutor device_;
  Monitor monitor_;
  Shutdown shutdown_;
  FastPath fast_path_;

  const Check* interrupt_ = nullptr;  // Of the caller that drives; null for the background thread.
  int checks_in_transfer_ = 0;

  // These keep their memory from step to step.
  std::vector<Announcement> announcements_;
  Batch batch_;
  std::vector<Handle> running_;
  std::vector<Task> tasks_;
};

}  // namespace hvd::core
