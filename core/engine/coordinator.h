#pragma once

#include <mutex>

#include "core/engine/background_thread.h"
#include "core/engine/collective.h"
#include "core/engine/deadlock_check.h"

namespace hvd::core {

/// When a submitted operation gets under way.
enum class Schedule : uint8_t {
  kNow,     ///< The background thread is woken for it.
  kOnWait,  ///< The caller is about to wait and will do the work itself, which saves two thread switches.
  /// As kNow if that takes no core from the caller's computing; else once the process waits or falls idle.
  kOnSpareCore,
  kSoon,  ///< As kOnWait if the caller waits within a millisecond, which it is likely to; else as kNow.
};

/// The engine as its callers see it: they submit operations and wait for them. Thread-safe.
///
/// A submitted operation goes into PendingOperations. One thread at a time takes the DriverSeat and does the
/// Driver's work on it: a caller that waits, or else the BackgroundThread. docs/threading.md has the rules.
class Coordinator {
 public:
  Coordinator(std::unique_ptr<Transport> transport, Options options);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator() { shutdown(); }  // NOLINT(bugprone-exception-escape): a running thread must not outlive it.

  const Placement& placement() const { return placement_; }
  const Transport& transport() const { return *transport_; }
  Streams& streams() { return streams_; }
  PendingOperations& pending() { return pending_; }
  Monitor& monitor() { return driver_.monitor(); }

  Handle submit(Collective&& collective, Schedule schedule);
  /// For the kinds that move no tensor. The caller is about to wait.
  Handle submit(Request request, Duration time_limit = {});
  /// Never blocks.
  void leave_group(int set);
  /// Returns when the operation is done. If `interrupt` throws, the operation stays pending.
  void wait(Operation& operation, const Check& interrupt);
  /// Returns whether the operation is done within `timeout`. The background thread does the work meanwhile.
  bool wait_for(const Operation& operation, Duration timeout, const Check& interrupt);

  /// Runs what was decided before this rank left, and fails the rest.
  void shutdown();
  /// After `shutdown`: whether collectives that were queued on the GPU have been aborted.
  bool has_lost_gpu_results() const { return driver_.has_lost_gpu_results(); }
  bool is_closed() { return driver_.shutdown().is_closed(); }

 private:
  template <class Make>
  Handle admit(int set, const Make& make);
  void start(Operation& operation, Schedule schedule);
  void drive_alone();
  void drive_for(Operation& operation, const Check& interrupt, bool has_spun);

  const std::unique_ptr<Transport> transport_;
  const Placement placement_;
  const Options options_;
  Streams streams_;
  PendingOperations pending_;
  DeadlockCheck deadlock_check_;
  DriverSeat seat_;
  Driver driver_;
  BackgroundThread background_;
  std::once_flag shut_down_;
};

}  // namespace hvd::core
