#include "ops/base/waiter.h"

namespace hvd::ops {

void Waiter::leave_shared_core() const {
  // The more neighbours, the more rarely they are looked at, so that a wait reads a few on average.
  constexpr size_t kReadsPerWait = 8;
  thread_local size_t allowance = 0;
  allowance += kReadsPerWait;
  if (allowance < neighbours_.size()) return;
  allowance = 0;
  const int core = doorbell_.core();
  const auto is_here = [core](const Doorbell* other) {
    return other->core() == core && other->has_awake_driver();
  };
  if (core < 0 || std::ranges::none_of(neighbours_, is_here)) return;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t vacant = allowed;
  for (const Doorbell* other : neighbours_) {
    if (const int taken = other->core(); taken >= 0) CPU_CLR(taken, &vacant);
  }
  doorbell_.set_core(-1);  // The other rank runs while this one moves, and must not move too.
  // The first call moves the thread. The second leaves it there, but as free to move as it was.
  if (sched_setaffinity(0, sizeof vacant, &vacant) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
  doorbell_.set_core(sched_getcpu());
}

}  // namespace hvd::ops
