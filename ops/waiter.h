#pragma once

#include <sched.h>

#include <functional>
#include <utility>

#include "ops/doorbell.h"

namespace hvd::ops {

/// Called now and then during a long wait. It ends the wait by throwing.
using Check = std::function<void()>;

/// How the attending thread waits for other ranks: it spins briefly, then gives way, then sleeps.
class Waiter {
 public:
  static constexpr Duration kCheckInterval = std::chrono::milliseconds(50);

  /// `crowded`: ranks outnumber cores, so spinning would only delay the one that is awaited.
  Waiter(Doorbell& doorbell, bool crowded) : doorbell_(doorbell), crowded_(crowded) {}

  Doorbell& doorbell() const { return doorbell_; }
  void set_check(Check check) { check_ = std::move(check); }

  /// Whether `ready` came true within the moment for which staying awake is cheaper than sleeping.
  template <class Ready>
  bool linger(const Ready& ready) const {
    for (int spins = crowded_ ? 0 : kSpins; spins > 0; --spins) {
      if (ready()) return true;
      relax();
    }
    for (const auto end = Clock::now() + kYieldTime; !ready(); sched_yield()) {
      if (Clock::now() > end) return false;
    }
    return true;
  }

  /// Whoever makes `ready` true must nudge this rank's doorbell.
  template <class Ready>
  void until(const Ready& ready) const {
    if (ready() || linger(ready)) return;
    for (auto due = Clock::now() + kCheckInterval;;) {
      doorbell_.nap(ready, kCheckInterval);
      if (ready()) return;
      check_if_due(due);
    }
  }

 private:
  static constexpr int kSpins = 400;
  static constexpr Duration kYieldTime = std::chrono::microseconds(200);

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void check_if_due(Clock::time_point& due) const {
    if (Clock::now() < due) return;
    if (check_) check_();
    due = Clock::now() + kCheckInterval;
  }

  Doorbell& doorbell_;
  bool crowded_;
  Check check_;
};

}  // namespace hvd::ops
