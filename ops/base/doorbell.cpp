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

void Doorbell::end_sleep() {
  if ((state_.fetch_and(~kAsleep) & kAsleep) != 0) wake(state_);
}

void Doorbell::wake_background() {
  if (background_is_due_.exchange(1) == 0) wake(background_is_due_);
}

void Doorbell::sleep_in_background(Duration timeout) {
  if (background_is_due_.load() == 0) sleep_while(background_is_due_, 0, timeout);
  background_is_due_.exchange(0);
}

}  // namespace hvd::ops
