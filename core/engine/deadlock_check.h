#pragma once

#include <atomic>
#include <thread>

#include "core/engine/pending_operations.h"
#include "core/options.h"
#include "ops/base/processor_time.h"

namespace hvd::core {

/// This rank's part in finding deadlocks: it announces when the rank is blocked, and on what. The negotiator
/// then looks for a cycle among the blocked ranks; see negotiation/waits.h. Thread-safe.
///
/// A blocked thread means a blocked rank only while that thread makes all calls. So the check ends for good
/// when a second thread submits or waits, unless that one is a helper of the first. Where a framework runs
/// graphs, any thread may submit, and the rank counts as blocked once the whole process has long been idle.
class DeadlockCheck {
 public:
  DeadlockCheck(PendingOperations& pending, ops::Doorbell& doorbell, const Options& options)
      : pending_(pending), doorbell_(doorbell), options_(options) {}

  /// The calling thread is about to submit or wait. This may run an adapter's callback, so hold no lock.
  void on_call() {
    if (std::this_thread::get_id() == first_caller_ || has_other_callers_ || runs_graphs()) return;
    const auto& is_helper = options_.application.is_helper_thread;
    if (!is_helper || !is_helper()) has_other_callers_ = true;
  }

  /// Lives while a caller is in a wait that has outlasted one check interval.
  class LongWait {
   public:
    LongWait(DeadlockCheck& check, Operation& operation) : check_(check), operation_(operation) {
      check_.on_call();
      check_.pending_.add_waiter(operation_);
    }
    LongWait(const LongWait&) = delete;
    LongWait& operator=(const LongWait&) = delete;

    ~LongWait() {  // NOLINT(bugprone-exception-escape): to stay announced as blocked could end a healthy job.
      check_.pending_.remove_waiter(operation_);
      if (check_.pending_.has_announcements()) check_.doorbell_.ring();
    }

    /// Call it after each check interval, and drive afterwards. It announces the wait twice: the negotiator
    /// reports a cycle at the second time, when all ranks that are part of it have had time to announce.
    void announce_if_due() {
      const Clock::time_point now = Clock::now();
      if (now < next_time_) return;
      next_time_ = now + kDelay;
      const bool runs_graphs = check_.runs_graphs();
      if (runs_graphs && !has_long_been_idle(now)) return;
      if (!check_.options_.check_deadlock || check_.has_other_callers_) return;
      if (operation_.time_limit > Duration() && operation_.time_limit <= kShortLimit) return;
      const bool is_repeat = check_.pending_.is_announced_as_blocked();
      if (is_repeat && has_repeated_) return;
      const auto& locate = check_.options_.application.locate;
      CallSite site = locate ? locate() : CallSite();
      if (site.has_company && now < since_ + kDelayBesideBusyThreads) return;
      has_repeated_ = is_repeat;
      check_.pending_.announce_blocked(operation_, std::move(site.line), check_.has_other_callers_,
                                       runs_graphs);
    }

   private:
    /// Whether no other thread has computed, and no operation has come or gone, for kDelayBesideBusyThreads.
    bool has_long_been_idle(Clock::time_point now) {
      // The calling thread drives, and on MPI that takes processor time.
      const Duration used = ops::time_of_process() - ops::time_of_thread();
      const bool has_computed = used - std::exchange(used_by_others_, used) > kDelay / 10;
      const uint64_t changes = check_.pending_.change_count();
      if (std::exchange(changes_, changes) != changes || has_computed) {
        idle_since_ = now;
        has_repeated_ = false;
        check_.pending_.announce_running();
      }
      return now >= idle_since_ + kDelayBesideBusyThreads;
    }

    static constexpr Duration kDelay = std::chrono::milliseconds(400);
    /// Other threads that are at work might yet make their first call.
    static constexpr Duration kDelayBesideBusyThreads = std::chrono::seconds(10);
    /// A wait with a time limit this short ends by that limit, with an error from which the job can go on.
    static constexpr Duration kShortLimit = std::chrono::seconds(10);

    DeadlockCheck& check_;
    Operation& operation_;
    const Clock::time_point since_ = Clock::now();
    Clock::time_point next_time_ = since_ + kDelay;
    bool has_repeated_ = false;
    Clock::time_point idle_since_ = since_;
    Duration used_by_others_{};
    uint64_t changes_ = 0;
  };

 private:
  bool runs_graphs() const { return options_.application.runs_graphs && options_.application.runs_graphs(); }

  PendingOperations& pending_;
  ops::Doorbell& doorbell_;
  const Options& options_;
  const std::thread::id first_caller_ = std::this_thread::get_id();
  std::atomic<bool> has_other_callers_ = false;
};

}  // namespace hvd::core
