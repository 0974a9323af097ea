#pragma once

#include <thread>

#include "ops/base/error.h"
#include "ops/base/waiter.h"

namespace hvd::ops::cuda {

/// Waits for something that rings no doorbell. A blocking call would never return once a peer is dead.
template <class Ready>
void poll_until(const Ready& ready, const Check& check) {
  using namespace std::chrono_literals;
  const auto start = Clock::now();
  for (auto due = start + Waiter::kCheckInterval; !ready();) {
    const auto now = Clock::now();
    if (now - start < 500us) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(200us);
    }
    if (now < due) continue;
    check();
    due = now + Waiter::kCheckInterval;
  }
}

/// Throws `message` once `patience` has passed. Until then it is `check`.
inline Check with_deadline(Duration patience, std::string message, Check check = {}) {
  return [deadline = Clock::now() + patience, message = std::move(message), check = std::move(check)] {
    if (check) check();
    if (Clock::now() > deadline) throw Error(ErrorCode::kSystem, message);
  };
}

}  // namespace hvd::ops::cuda
