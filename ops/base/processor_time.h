#pragma once

#include <chrono>
#include <ctime>

/// The processor time that has been used so far.
namespace hvd::ops {

inline std::chrono::nanoseconds read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

inline std::chrono::nanoseconds time_of_process() { return read_clock(CLOCK_PROCESS_CPUTIME_ID); }
inline std::chrono::nanoseconds time_of_thread() { return read_clock(CLOCK_THREAD_CPUTIME_ID); }

}  // namespace hvd::ops
