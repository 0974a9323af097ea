#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace hvd::ops {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

/// Wakes the thread that must act on a rank's news. Works across processes when it lies in shared memory.
///
/// At most one thread of a rank attends to news at a time. While it is awake, ringing costs no system call.
/// While none attends, ringing summons the background thread.
///
/// Publish the news by a sequentially consistent store before ringing, and look for it by such a load.
class alignas(64) Doorbell {
 public:
  /// For news that only an attending thread can be waiting for.
  void nudge() {
    if (attendant_.load() == kNapping) wake_attendant();
  }

  void ring() {
    const uint32_t attendant = attendant_.load();
    if (attendant == kNapping) wake_attendant();
    if (attendant == kAway) summon();
  }

  bool is_awake() const { return attendant_.load() == kAwake; }
  void attend() { attendant_.store(kAwake); }
  /// Look for news once more afterwards: a ring just before this call woke nobody.
  void leave() { attendant_.store(kAway); }

  /// The attending thread sleeps until a ring, a signal or the timeout, unless there is news already.
  template <class HasNews>
  void nap(const HasNews& has_news, Duration timeout) {
    attendant_.store(kNapping);
    if (!has_news()) sleep_while(attendant_, kNapping, timeout);
    attendant_.store(kAwake);
  }

  void summon();
  void await_summons(Duration timeout);

 private:
  enum : uint32_t { kAway, kAwake, kNapping };

  static void sleep_while(std::atomic<uint32_t>& word, uint32_t value, Duration timeout);
  void wake_attendant();

  std::atomic<uint32_t> attendant_{kAway};
  std::atomic<uint32_t> summoned_{0};
};

}  // namespace hvd::ops
