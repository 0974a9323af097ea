#pragma once

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstdint>

/// MPI libraries count on their launcher to kill the job when a rank dies. Where none does, a send to the
/// dead rank may crash or never return. The guard turns the crash into an error, and lets others see the
/// hang.
namespace hvd::ops::mpi {

/// What a guarded function returns if it has crashed, or an earlier one has. MPI's own codes are not
/// negative.
inline constexpr int kCrashed = -1;

class CallGuard {
 public:
  /// Guards all later calls. Other crashes go on to the handler that the process had.
  static void enable();

  /// Whether hvdcpp is inside a guarded call, on any thread.
  static bool is_in_call() { return started != returned; }
  /// How many have returned.
  static uint64_t returned_count() { return returned; }

  template <class Call>
  static int run(const Call& call) {
    if (!is_enabled.load(std::memory_order_relaxed)) return call();
    if (has_crashed) return kCrashed;  // The crashed call may hold MPI's locks for good.
    CallGuard guard;
    if (sigsetjmp(guard.escape_, /*savemask=*/0) != 0) return kCrashed;
    return call();
  }

  CallGuard(const CallGuard&) = delete;
  CallGuard& operator=(const CallGuard&) = delete;

 private:
  CallGuard();
  ~CallGuard();
  static void on_fault(int signal, siginfo_t* details, void* context);

  static inline std::atomic<bool> is_enabled = false;
  static inline std::atomic<bool> has_crashed = false;
  static inline std::atomic<uint64_t> started = 0;
  static inline std::atomic<uint64_t> returned = 0;

  sigjmp_buf escape_{};
};

/// One of MPI's functions, called under the guard.
template <class Signature>
struct Guarded;

template <class... Parameters>
struct Guarded<int(Parameters...)> {
  void* function;

  int operator()(Parameters... arguments) const {
    return CallGuard::run([&] { return reinterpret_cast<int (*)(Parameters...)>(function)(arguments...); });
  }
};

}  // namespace hvd::ops::mpi
