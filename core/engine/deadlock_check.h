#pragma once

#include <atomic>
#include <thread>

#include "core/engine/pending_operations.h"
#include "core/options.h"

namespace hvd::core {

/// This rank's part in finding deadlocks: it announces when the rank is blocked, and on what. The negotiator
/// then looks for a cycle among the blocked ranks; see negotiation/waits.h. Thread-safe.
///
/// A blocked thread means a blocked rank only while that thread makes all calls. So the check ends for good
/// when a second thread submits or waits, unless that one is a helper of the first.
class DeadlockCheck {
 public:
  DeadlockCheck(PendingOperations& pending, ops::Doorbell& doorbell, const Options& options)
      : pending_(pending), doorbell_(doorbell), options_(options) {}

  /// The calling thread is about to submit or wait. This may run an adapter's callback, so hold no lock.
  void on_call() {
    if (std::this_thread::get_id() == first_caller_ || has_other_callers_) return;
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
      if (!check_.options_.check_deadlock || check_.has_other_callers_) return;
      if (operation_.time_limit > Duration() && operation_.time_limit <= kShortLimit) return;
      const bool is_repeat = check_.pending_.is_announced_as_blocked();
      if (is_repeat && has_repeated_) return;
      const auto& locate = check_.options_.application.locate;
      CallSite site = locate ? locate() : CallSite();
      if (site.has_company && now < since_ + kDelayBesideBusyThreads) return;
      has_repeated_ = is_repeat;
      check_.pending_.announce_blocked(operation_, std::move(site.line), check_.has_other_callers_);
    }

   private:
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
  };

 private:
  PendingOperations& pending_;
  ops::Doorbell& doorbell_;
  const Options& options_;
  const std::thread::id first_caller_ = std::this_thread::get_id();
  std::atomic<bool> has_other_callers_ = false;
};

}  // namespace hvd::core
