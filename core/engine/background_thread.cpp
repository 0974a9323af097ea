#include "core/engine/background_thread.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "ops/base/processor_time.h"
#include "ops/base/thread.h"

namespace hvd::core {
namespace {

using namespace std::chrono_literals;

/// Tells whether this process has stopped computing.
class IdleMeter {
 public:
  static constexpr Duration kWindow = 10ms;

  /// Whether it used next to no processor time in the window that has just ended. After a second it says so
  /// anyway: a rank that computes without end must still answer the watchdog.
  bool has_idled() {
    const IdleMeter now;
    const Duration elapsed = now.wall_ - wall_;
    if (elapsed < kWindow) return false;
    wall_ = now.wall_;
    return now.used_ - std::exchange(used_, now.used_) < elapsed / 10 || wall_ > start_ + 1s;
  }

 private:
  Clock::time_point wall_ = Clock::now();
  Clock::time_point start_ = wall_;
  Duration used_ = ops::time_of_process();
};

/// Lets the calling thread interrupt one that computes as soon as it wakes. It gets no more processor time
/// for that. Linux before 6.12 ignores the request.
void ask_for_short_time_slices() {
  constexpr uint64_t kResetOnFork = 1;
  constexpr uint64_t kShortestSliceNanoseconds = 100'000;
  // The kernel's sched_attr, which glibc declares only from 2.41 on.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.flags = kResetOnFork;
  attributes.runtime = kShortestSliceNanoseconds;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

BackgroundThread::BackgroundThread(Transport& transport, const PendingOperations& pending, DriverSeat& seat,
                                   Driver& driver)
    : transport_(transport),
      pending_(pending),
      seat_(seat),
      driver_(driver),
      doorbell_(transport.waiter().doorbell()) {
  if (transport.placement().size == 1) return;
  thread_ =
      ops::start_thread("hvd-coordinator", [this, limit = transport.sleep_limit(false)] { run(limit); });
}

void BackgroundThread::wake() {
  deferral_ = kNotDeferred;
  doorbell_.ring();
}

void BackgroundThread::wake_when_idle() {
  if (!transport_.takes_compute_time() || driver_.uses_nccl()) return wake();
  if (deferral_ != kNotDeferred) return;
  // The mark goes first, so that a `wake` from another thread either clears it or is counted here.
  deferral_ = ++deferrals_;
  if (pending_.open_count() != 1) return wake();
  doorbell_.ring();  // The thread starts to watch for idleness.
}

void BackgroundThread::wake_soon() {
  constexpr int kShortSleeps = 20;
  deferral_ = kNotDeferred;
  if (short_sleeps_.exchange(kShortSleeps) == 0) doorbell_.wake_background();
  doorbell_.wake_driver();
}

void BackgroundThread::run(Duration limit) {
  if (transport_.placement().local_size < transport_.placement().size) ask_for_short_time_slices();
  IdleMeter meter;
  uint64_t metered = kNotDeferred;
  for (Duration sleep = 0s; !driver_.shutdown().is_closed(); doorbell_.sleep_in_background(sleep)) {
    has_timer_ = true;
    const uint64_t deferral = deferral_;
    if (std::exchange(metered, deferral) != deferral) meter = {};
    if (deferral != kNotDeferred && !meter.has_idled()) {
      sleep = IdleMeter::kWindow;
    } else if (seat_.try_take()) {
      sleep = limit = drive();
    } else {
      sleep = std::clamp<Duration>(limit, 5ms, kCheckInterval);
    }
    if (short_sleeps_ > 0) {
      --short_sleeps_;
      sleep = std::min<Duration>(sleep, 1ms);
    }
  }
}

Duration BackgroundThread::drive() {
  deferral_ = kNotDeferred;
  driver_.run_until_idle();
  Duration sleep = 0s;
  seat_.release([&](bool was_rung) {
    if (driver_.shutdown().is_closed()) return false;
    has_timer_ = driver_.needs_checks();
    sleep = std::min<Duration>(transport_.sleep_limit(pending_.open_count() > 0),
                               has_timer_ ? kCheckInterval : 1h);
    return has_work_left(was_rung);
  });
  return sleep;
}

/// A message for this rank rings the doorbell, unless it is the decision on an open operation. Any other
/// message concerns other ranks only, and waking for it would cost a tight loop a system call each time.
bool BackgroundThread::has_work_left(bool was_rung) {
  return was_rung || pending_.open_count() > 0 ? driver_.has_work() : driver_.has_outgoing();
}

void BackgroundThread::take_over() {
  seat_.release([&](bool was_rung) {
    if (driver_.shutdown().is_closed()) return false;
    if (has_work_left(was_rung)) return true;
    if (!driver_.needs_checks()) return false;
    // Its timer may be missing, or too slow for a transport that must be polled.
    const bool must_poll = pending_.open_count() > 0 || transport_.has_unsent();
    return !has_timer_ || (must_poll && transport_.sleep_limit(true) < kCheckInterval);
  });
}

void BackgroundThread::join() {
  doorbell_.wake_background();
  if (thread_.joinable()) thread_.join();
}

}  // namespace hvd::core
