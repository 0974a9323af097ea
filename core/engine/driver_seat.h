#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/engine/operation.h"

namespace hvd::core {

/// Lets one thread at a time be the driver. It is a lock that a caller can stop waiting for as soon as the
/// present driver has completed that caller's operation. Thread-safe.
class DriverSeat {
 public:
  explicit DriverSeat(ops::Doorbell& doorbell) : doorbell_(doorbell) {}

  /// For the background thread, which has nothing to do while another thread drives.
  bool try_take() {
    const std::scoped_lock lock(mutex_);
    return take_if_free();
  }

  /// For a caller. Returns false if the operation is done first, or after `timeout`.
  bool take_for(const Operation& operation, Duration timeout) {
    std::unique_lock lock(mutex_);
    if (driver_ == std::this_thread::get_id()) {
      fail(ErrorCode::kUnsupported, operation.key.label(),
           ": a signal handler cannot wait while the code that it interrupted is in a transfer. Set a flag "
           "there, and act on it in the training loop.");
    }
    const auto can_go_on = [&] { return operation.is_done() || driver_ == std::thread::id(); };
    if (!can_go_on()) {
      doorbell_.wake_driver();  // It has yet to announce this operation.
      changed_.wait_for(lock, timeout, can_go_on);
    }
    return !operation.is_done() && take_if_free();
  }

  /// For a caller that must not get caught in a transfer. Returns when the operation is done, or after
  /// `timeout`.
  void stand_by(const Operation& operation, Duration timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, timeout, [&] { return operation.is_done(); });
  }

  /// Gives the seat up, and wakes the background thread if `leaves_work(whether the doorbell has rung)`.
  /// Nobody can take the seat during that call, so it may still use what only the driver may.
  template <class LeavesWork>
  void release(const LeavesWork& leaves_work) {
    const std::scoped_lock lock(mutex_);
    if (leaves_work(doorbell_.leave())) doorbell_.wake_background();
    driver_ = {};
    changed_.notify_all();
  }

  /// The driver calls this after it has completed operations.
  void notify_waiters() {
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
  }

 private:
  bool take_if_free() {
    if (driver_ != std::thread::id()) return false;
    driver_ = std::this_thread::get_id();
    doorbell_.enter();
    return true;
  }

  ops::Doorbell& doorbell_;
  std::mutex mutex_;
  std::condition_variable changed_;  // An operation is done, or the seat is free.
  std::thread::id driver_;
};

}  // namespace hvd::core
