#pragma once

#include <atomic>
#include <thread>

#include "core/engine/driver.h"

namespace hvd::core {

/// Drives while no caller does, and holds the rules for when it must be woken.
///
/// It sleeps until the doorbell rings. Only while the driver needs regular checks does it wake on a timer
/// too.
class BackgroundThread {
 public:
  /// A job of one rank gets no thread, since its callers never have to wait.
  BackgroundThread(Transport& transport, const PendingOperations& pending, DriverSeat& seat, Driver& driver);

  /// An operation has been queued, and should start now.
  void wake();
  /// An operation has been queued, and should start now only if that takes no core from the caller's
  /// computing. Otherwise it starts when a caller waits or the process falls idle.
  void wake_when_idle();
  /// An operation has been queued, and should start within a millisecond unless a caller waits for it by
  /// then. In a loop this costs no system call.
  void wake_soon();

  /// A caller has taken the seat.
  void on_caller_driving() { deferral_.store(kNotDeferred, std::memory_order_relaxed); }
  /// A caller gives the seat up. This thread is woken if the caller leaves anything behind.
  void take_over();

  /// Call it once the runtime is closed.
  void join();

 private:
  static constexpr uint64_t kNotDeferred = 0;

  /// `limit` is how long it may sleep until it has driven for the first time.
  void run(Duration limit);
  /// Drives, and returns how long this thread may sleep afterwards.
  Duration drive();
  bool has_work_left(bool was_rung);

  Transport& transport_;
  const PendingOperations& pending_;
  DriverSeat& seat_;
  Driver& driver_;
  ops::Doorbell& doorbell_;
  std::atomic<bool> has_timer_ = true;  // It will wake by itself within a check interval.
  /// While all open operations wait for the process to fall idle, a number that is new each time.
  std::atomic<uint64_t> deferral_ = kNotDeferred;
  std::atomic<uint64_t> deferrals_ = 0;
  /// How many more times it will sleep only briefly, for `wake_soon`.
  std::atomic<int> short_sleeps_ = 0;
  std::thread thread_;
};

}  // namespace hvd::core
