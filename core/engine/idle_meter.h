#pragma once

#include <ctime>
#include <utility>

#include "core/types.h"

namespace hvd::core {

/// Tells whether this process has stopped computing.
class IdleMeter {
 public:
  static constexpr Duration kWindow = std::chrono::milliseconds(10);

  /// Whether it used next to no processor time in the window that has just ended. After a second it says so
  /// anyway: a rank that computes without end must still answer the watchdog.
  bool has_idled() {
    const IdleMeter now;
    const Duration elapsed = now.wall_ - wall_;
    if (elapsed < kWindow) return false;
    wall_ = now.wall_;
    return now.used_ - std::exchange(used_, now.used_) < elapsed / 10 ||
           wall_ > start_ + std::chrono::seconds(1);
  }

 private:
  static Duration processor_time() {
    timespec time{};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

  Clock::time_point wall_ = Clock::now();
  Clock::time_point start_ = wall_;
  Duration used_ = processor_time();
};

}  // namespace hvd::core
