#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace hvd::ops {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

/// Wakes the thread of a rank that must read a new message. It works across processes when it lies in shared
/// memory, where zeroed memory is its initial state.
///
/// At most one thread of a rank reads messages at a time: the driver, between its `enter` and `leave`. While
/// there is no driver, the background thread is woken to become one.
///
/// Publish a message by a sequentially consistent store before ringing, and look for it by such a load.
/// Release and acquire are not enough: each side stores and then loads, and if both loads passed their
/// stores, the driver would sleep on a message for which nobody wakes it.
class alignas(64) Doorbell {
 public:
  /// No ring is lost: either a thread is woken, or the driver's `leave` reports the ring. It costs no system
  /// call while the driver is awake.
  void ring() {
    if ((state_.fetch_or(kRung) & kHasDriver) == 0) wake_background();
    wake_driver();
  }

  /// Cheaper than `ring`, for what only a driver can be waiting for, such as the next chunk of a transfer.
  void wake_driver() {
    if ((state_.load() & kAsleep) != 0) end_sleep();
  }

  void wake_background();

  bool has_awake_driver() const { return (state_.load() & (kHasDriver | kAsleep)) == kHasDriver; }

  /// The core on which the rank's own work last waited, or -1. It is only a hint.
  int core() const { return core_plus_one_.load(std::memory_order_relaxed) - 1; }
  void set_core(int index) {
    if (index != core()) core_plus_one_.store(index + 1, std::memory_order_relaxed);
  }

  void enter() { state_.store(kHasDriver); }
  /// Returns whether it has rung since `enter`. If so, a message may still be unread.
  [[nodiscard]] bool leave() { return (state_.exchange(0) & kRung) != 0; }

  /// The driver sleeps until it is woken, a signal comes or the time is up, unless `ready` is true already.
  template <class Ready>
  void sleep_as_driver(const Ready& ready, Duration timeout) {
    const uint32_t asleep = state_.fetch_or(kAsleep) | kAsleep;
    if (!ready()) sleep_while(state_, asleep, timeout);
    state_.fetch_and(~kAsleep);
  }

  /// Returns at once if `wake_background` was called since the last return.
  void sleep_in_background(Duration timeout);

 private:
  enum : uint32_t { kHasDriver = 1, kAsleep = 2, kRung = 4 };

  static void sleep_while(std::atomic<uint32_t>& word, uint32_t value, Duration timeout);
  void end_sleep();

  std::atomic<uint32_t> state_{0};
  std::atomic<uint32_t> background_is_due_{0};
  std::atomic<int> core_plus_one_{0};
};

}  // namespace hvd::ops
