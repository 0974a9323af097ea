#include "ops/base/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace hvd::ops {
namespace {

// A bare futex, because std::atomic::wait works only within one process.
void wake(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0); }

}  // namespace

void Doorbell::sleep_while(std::atomic<uint32_t>& word, uint32_t value, Duration timeout) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout);
  const timespec limit{.tv_sec = seconds.count(), .tv_nsec = (timeout - seconds).count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
}

void Doorbell::wake_attendant() {
  uint32_t expected = kNapping;
  if (attendant_.compare_exchange_strong(expected, kAwake)) wake(attendant_);
}

void Doorbell::summon() {
  if (summoned_.exchange(1) == 0) wake(summoned_);
}

void Doorbell::await_summons(Duration timeout) {
  if (summoned_.load() == 0) sleep_while(summoned_, 0, timeout);
  summoned_.exchange(0);
}

}  // namespace hvd::ops
