#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "core/engine/collective.h"
#include "core/engine/device_executor.h"
#include "core/engine/executor.h"
#include "core/engine/idle_meter.h"
#include "core/engine/pending_operations.h"
#include "core/monitor/monitor.h"
#include "core/negotiation/fusion.h"
#include "core/transport/transport.h"

namespace hvd::core {

/// When a submitted operation gets under way.
enum class Schedule : uint8_t {
  kNow,     ///< The background thread is woken for it.
  kOnWait,  ///< The caller is about to wait and will do the work itself, which saves two thread switches.
  /// As kNow if that takes no core from the caller's computing; else once the process waits or falls idle.
  kOnSpareCore,
};

/// Announces this rank's operations, follows the job's order and runs each entry. Thread-safe.
///
/// One thread at a time, the driver, does that work: a caller that waits, or else the background thread.
class Coordinator {
 public:
  Coordinator(std::unique_ptr<Transport> transport, const Options& options);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator() { shutdown(); }  // NOLINT(bugprone-exception-escape): a running thread must not outlive it.

  const Placement& placement() const { return placement_; }
  Streams& streams() { return streams_; }
  Monitor& monitor() { return monitor_; }

  Handle submit(Collective collective, Schedule schedule);
  /// For the kinds that move no tensor. The caller is about to wait.
  Handle submit(Request request);
  /// Returns when the operation is done. If `interrupt` throws, the operation stays pending.
  void wait(Operation& operation, const Check& interrupt);

  /// Calls `use(pending)` under the lock.
  template <class Use>
  auto with_pending(const Use& use) {
    const std::scoped_lock lock(mutex_);
    return use(pending_);
  }

  /// The ranks that can still be reached.
  RankSet present() {
    return closed_ ? RankSet()
                   : with_pending([](const PendingOperations& pending) { return pending.sets().present(); });
  }

  /// Runs what was decided before this rank left, and fails the rest.
  void shutdown();

 private:
  class Driver;
  class Vigil;

  /// Notes that the calling thread submits or waits. Needs the lock.
  void note_caller();
  void enqueue(const Handle& operation);
  void announce_soon();
  /// Returns whether the background thread needs waking.
  bool needs_waking(const Operation& operation, Schedule schedule);
  void run_in_background();
  /// Drives until the operation is done or a check is due.
  void drive_for(const Operation& operation);
  /// Returns false if there was nothing to run.
  bool step();
  void run(const FusedDecisions& decisions);
  const SetContext* group_for(int set);
  bool has_work() { return queued_.load() || transport_->has_news(); }
  /// Whether anything could be left waiting for a dead peer, or for a flush. Needs the lock.
  bool needs_watching() const {
    return pending_.open_count() > 0 || device_.needs_watching() || monitor_.timeline().has_unflushed();
  }
  void check_health();
  void check_in_transfer();
  /// Turns the exception in flight into the end of the runtime.
  void break_down();
  void close(const Error& reason, std::optional<int> culprit);

  const std::unique_ptr<Transport> transport_;
  const Placement placement_;
  const Options options_;
  ops::Waiter& waiter_;
  Streams streams_;

  std::mutex mutex_;
  std::condition_variable changed_;  // An operation is done, or the driver's seat is free.
  PendingOperations pending_;
  std::thread::id driver_;
  /// While one thread makes all calls, its being blocked means that this rank is.
  std::optional<std::thread::id> sole_caller_ = std::this_thread::get_id();
  bool background_checks_ = true;      // The background thread will wake by itself to look for deaths.
  std::optional<IdleMeter> deferral_;  // Set while all open operations wait for a spare core.
  std::atomic<bool> queued_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<Clock::time_point> give_up_at_ = Clock::time_point::max();

  // The driver's own.
  std::map<int, SetContext> groups_;
  DeviceExecutor device_;
  Monitor monitor_;
  std::vector<Announcement> announcements_;
  Batch batch_;
  std::vector<Handle> running_;
  std::vector<Task> tasks_;
  const Check* interrupt_ = nullptr;
  int checks_in_transfer_ = 0;

  std::once_flag shut_down_;
  std::thread background_;
};

}  // namespace hvd::core
