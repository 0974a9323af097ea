#pragma once

#include <sched.h>

#include <algorithm>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "ops/base/doorbell.h"

namespace hvd::ops {

/// Called now and then during a long wait. It ends the wait by throwing.
using Check = std::function<void()>;

/// How the driver waits for other ranks: it spins briefly, then yields its core, then sleeps.
class Waiter {
 public:
  static constexpr Duration kCheckInterval = std::chrono::milliseconds(50);

  /// `crowded`: ranks outnumber cores, so spinning would only delay the one that is awaited.
  Waiter(Doorbell& doorbell, bool crowded) : doorbell_(doorbell), crowded_(crowded) {}

  /// While it lives, `until` keeps calling `progress`. That is for a rank whose MPI transfers must go on
  /// while it waits for another rank of its host. It may be null.
  class Progress {
   public:
    Progress(const Waiter& waiter, const Check* progress)
        : waiter_(waiter), outer_(std::exchange(waiter.progress_, progress)) {}
    Progress(const Progress&) = delete;
    Progress& operator=(const Progress&) = delete;
    ~Progress() { waiter_.progress_ = outer_; }

   private:
    const Waiter& waiter_;
    const Check* outer_;
  };

  Doorbell& doorbell() const { return doorbell_; }
  void set_check(Check check) { check_ = std::move(check); }

  /// The doorbells of the host's other ranks, whose cores a spinning caller keeps away from.
  void set_neighbours(std::vector<const Doorbell*> neighbours) { neighbours_ = std::move(neighbours); }
  /// Whether the driver is the background thread. The core of a rank that waits is a good place for that.
  void set_in_background(bool is_in_background) { is_in_background_ = is_in_background; }

  /// For ranks that look for messages by calling MPI. That is too slow to spin on, and the peers that are
  /// awaited may need these very cores.
  void never_spin() { crowded_ = true; }

  /// How long to sleep between polls when nothing has happened for `quiet`. It adds a few percent to a wait.
  static Duration poll_interval(Duration quiet) {
    return std::clamp<Duration>(quiet / 16, std::chrono::microseconds(20), std::chrono::milliseconds(2));
  }

  /// Spins and yields for about as long as a sleep and a wake-up would cost. Returns whether `ready` came
  /// true.
  template <class Ready>
  bool spin_briefly(const Ready& ready) const {
    if (!crowded_) {
      doorbell_.set_core(is_in_background_ ? -1 : sched_getcpu());
      for (int spins = kSpins; spins > 0; --spins) {
        if (ready()) return true;
        relax();
      }
      leave_shared_core();
    }
    for (const auto end = Clock::now() + kYieldTime; !ready(); sched_yield()) {
      if (Clock::now() > end) return false;
    }
    return true;
  }

  /// Whoever makes `ready` true must call `wake_driver` on this rank's doorbell.
  template <class Ready>
  void until(const Ready& ready) const {
    if (ready() || spin_briefly(ready)) return;
    if (progress_ != nullptr) return sleep_with_progress(ready);
    for (auto due = Clock::now() + kCheckInterval;;) {
      doorbell_.sleep_as_driver(ready, kCheckInterval);
      if (ready()) return;
      check_if_due(due);
    }
  }

  /// For events that ring no doorbell, such as the arrival of an MPI message. If `ready` also drives work of
  /// several `rounds`, each sleep could delay one of them, so the sleeps grow that many times more slowly.
  template <class Ready>
  void poll_until(const Ready& ready, int rounds = 1) const {
    if (ready()) return;
    const auto start = Clock::now();
    const bool shares_core = is_in_background_ && start < shares_core_until_;
    if (!shares_core) {
      const bool is_ready = spin_briefly(ready);
      if (is_in_background_ && Clock::now() - start > kLongYield) shares_core_until_ = start + kSharingTime;
      if (is_ready) return;
    }
    const Duration shortest = shares_core ? kSleepOnSharedCore : Duration();
    for (auto due = start + kCheckInterval; !ready(); check_if_due(due)) {
      std::this_thread::sleep_for(std::max(shortest, poll_interval((Clock::now() - start) / rounds)));
    }
  }

 private:
  static constexpr int kSpins = 400;
  static constexpr Duration kYieldTime = std::chrono::microseconds(200);
  /// A yield to a thread that computes costs a whole time slice, for which the network stands idle. A thread
  /// that wakes from a sleep gets its core back sooner, so after such a yield the background thread only
  /// sleeps.
  static constexpr Duration kLongYield = std::chrono::milliseconds(1);
  static constexpr Duration kSharingTime = std::chrono::milliseconds(100);
  static constexpr Duration kSleepOnSharedCore = std::chrono::microseconds(150);

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    // `yield` does nothing on cores without hardware threads, such as Graviton's and Grace's, so the spins
    // would end far sooner than on x86. `isb` waits for the pipeline to drain, much as `pause` does.
    asm volatile("isb");
#endif
  }

  /// Linux often wakes a rank on the core of the one that woke it. Two that yield to each other then stay
  /// there for milliseconds, at a fraction of their speed, while another core is idle.
  void leave_shared_core() const;

  template <class Ready>
  void sleep_with_progress(const Ready& ready) const {
    const auto start = Clock::now();
    for (auto due = start + kCheckInterval; !ready(); check_if_due(due)) {
      (*progress_)();
      doorbell_.sleep_as_driver(ready, std::max(kSleepOnSharedCore, poll_interval(Clock::now() - start)));
    }
  }

  void check_if_due(Clock::time_point& due) const {
    if (Clock::now() < due) return;
    if (check_) check_();
    due = Clock::now() + kCheckInterval;
  }

  Doorbell& doorbell_;
  bool crowded_;
  bool is_in_background_ = false;
  mutable Clock::time_point shares_core_until_;
  std::vector<const Doorbell*> neighbours_;
  Check check_;
  mutable const Check* progress_ = nullptr;
};

}  // namespace hvd::ops
