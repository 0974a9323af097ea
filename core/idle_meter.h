#pragma once

#include <ctime>

#include "core/types.h"

namespace hvd::core {

/// Tells whether this process has stopped computing.
class IdleMeter {
 public:
  static constexpr Duration kWindow = std::chrono::milliseconds(10);

  /// Whether it used next to no processor time in the window that has just ended.
  bool has_idled() {
    const IdleMeter now;
    const Duration elapsed = now.wall_ - wall_;
    if (elapsed < kWindow) return false;
    const Duration used = now.used_ - used_;
    *this = now;
    return used < elapsed / 10;
  }

 private:
  static Duration processor_time() {
    timespec time{};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

  Clock::time_point wall_ = Clock::now();
  Duration used_ = processor_time();
};

}  // namespace hvd::core
