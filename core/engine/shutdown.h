#pragma once

#include "core/engine/device_executor.h"
#include "core/engine/driver_seat.h"
#include "core/engine/pending_operations.h"
#include "core/monitor/monitor.h"

namespace hvd::core {

/// The end of a runtime, in good order or after a failure. Closing tells the other ranks, stops the GPU's
/// collectives and fails all open operations. It happens once, and on the driver.
class Shutdown {
 public:
  Shutdown(Transport& transport, PendingOperations& pending, DriverSeat& seat, DeviceExecutor& device,
           Monitor& monitor, const Options& options)
      : transport_(transport),
        pending_(pending),
        seat_(seat),
        device_(device),
        monitor_(monitor),
        gpu_patience_(std::max(kGpuPatience, options.stall_warning)) {}

  /// For any thread.
  bool is_closed() const { return is_closed_; }
  /// For any thread. Ends the timeline, and queues this rank's departure for the caller to wait on. Null if
  /// the runtime is closed already.
  Handle begin() {
    monitor_.timeline().stop(pending_.present());
    monitor_.timeline().flush();
    began_ = Clock::now();
    return pending_.admit_leave();
  }

  /// Throws if the departure has taken too long.
  void check_deadline() const {
    const Clock::time_point began = began_;
    if (began == Clock::time_point()) return;
    const Duration waited = Clock::now() - std::max(began, device_.last_progress());
    if (waited <= (device_.has_gpu() ? gpu_patience_ : kPatience)) return;
    throw Error::shutdown(
        ErrorCode::kNotRunning,
        device_.has_gpu()
            ? cat("this rank has left the job, while its GPU or another rank did not respond for ",
                  in_seconds(gpu_patience_),
                  ". If such a wait is normal, synchronize with the GPU before the shutdown.")
            : "this rank has left the job, while another did not respond.");
  }

  /// The departure has been decided, so all that came before it has run.
  void close_after_leaving() {
    close(Error::shutdown(ErrorCode::kNotRunning, "this rank has left the job."), std::nullopt);
  }

  /// Call it in a catch block. With `rethrows`, an exception from a caller's interrupt goes on to it.
  void close_after_exception(bool rethrows) {
    const int rank = transport_.placement().rank;
    try {
      rethrow_cause();
    } catch (const Error& error) {
      close(error, error.peer() >= 0 ? error.peer() : rank);
    } catch (const std::bad_alloc&) {
      close(Error(ErrorCode::kSystem, "the runtime ran out of memory."), rank);
    } catch (...) {
      close(Error::shutdown(ErrorCode::kNotRunning, "a transfer was interrupted halfway."), rank);
      if (rethrows) throw;
    }
  }

 private:
  /// How long a departure waits for a peer that has stopped in the middle of a transfer.
  static constexpr Duration kPatience = std::chrono::seconds(1);
  /// With GPUs, a rank in good health may wait for its queued work, or for NCCL to make or free a
  /// communicator.
  static constexpr Duration kGpuPatience = std::chrono::minutes(1);

  [[noreturn]] void rethrow_cause() {
    try {
      throw;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kSystem && !is_closed_) transport_.explain_failure();
      throw;
    }
  }

  void close(const Error& reason, std::optional<int> culprit) {
    if (is_closed_.exchange(true)) return;
    monitor_.close();
    transport_.close(culprit);
    device_.abort(reason);
    pending_.close(reason);
    seat_.notify_waiters();
  }

  Transport& transport_;
  PendingOperations& pending_;
  DriverSeat& seat_;
  DeviceExecutor& device_;
  Monitor& monitor_;
  const Duration gpu_patience_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<Clock::time_point> began_{};
};

}  // namespace hvd::core
