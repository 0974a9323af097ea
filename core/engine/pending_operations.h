#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "core/engine/operation.h"
#include "core/engine/pending_memory.h"
#include "core/monitor/watchdog.h"
#include "core/negotiation/fusion.h"
#include "core/negotiation/process_sets.h"

namespace hvd::core {

/// Far above real use. It turns a runaway loop into an error before it exhausts the memory.
inline constexpr size_t kMostPendingRequests = 200'000;

/// The queue between the threads that submit and the driver. It holds this rank's open operations, the names
/// in use, the announcements that are still to be sent and the process sets.
///
/// Thread-safe. Its lock is held only briefly, and never while an adapter's callback runs.
class PendingOperations {
 public:
  PendingOperations(int rank, int size) : rank_(rank), size_(size), sets_(size) {}

  /// Queues the operation that `make(the ProcessSet)` returns, and numbers it if it has no name. Throws,
  /// and then counts nothing, if this rank cannot submit to the set or the name is in use.
  template <class Make>
  Handle admit(int set, const Make& make) {
    const std::scoped_lock lock(mutex_);
    Handle operation = make(usable_set(set));
    require_possible(*operation->key.request);
    enqueue(operation);
    return operation;
  }
  /// Compares a new operation's tensors with those that are pending. Only `admit`'s `make` may call it.
  void check_memory(Operation& operation) const {
    if (!memory_.empty()) memory_.check(operation);
  }
  /// Queues this rank's departure, which a deadlock or a lost peer does not prevent. Null once closed.
  Handle admit_leave();
  /// Refuses the group's later calls at once. Does nothing if the group has ended in another way.
  void leave_group(int set);
  void add_to_departure(Term term);
  bool is_open() const;
  /// Frees the operation's name, at once or when it is done. Its memory no longer counts as pending.
  void release(Operation& operation);
  /// Calls `callback`, with no lock held, once the operation is done.
  void on_completion(Operation& operation, std::function<void()> callback);
  /// For the set's operations that have no limit of their own.
  void set_time_limit(int set, Duration limit);

  /// Throws unless this rank can submit to the set.
  RankSet members(int set) const;
  /// None for a set that does not exist.
  std::optional<RankSet> find_members(int set) const;
  /// The ranks that have not left the job; none once this one has.
  RankSet present() const;
  /// How many times all ranks have joined.
  uint64_t join_count() const { return join_count_; }
  size_t open_count() const { return open_count_; }
  bool has_announcements() const { return has_announcements_; }

  // For the deadlock check.

  /// Counts the callers that are in a long wait for the operation.
  void add_waiter(Operation& operation);
  /// Also takes back the announcement that this rank is blocked.
  void remove_waiter(Operation& operation);
  /// Announces that this rank can do nothing until `operation` is decided, unless `other_callers` is set by
  /// then. A later submission takes that back.
  void announce_blocked(const Operation& operation, std::string line, const std::atomic<bool>& other_callers,
                        bool waits_for_any);
  void announce_running();
  bool is_announced_as_blocked() const;
  /// Grows with each operation that is submitted or completed.
  uint64_t change_count() const;

  // For the driver.

  void take_announcements(std::vector<Announcement>& announcements);
  /// Only the driver changes the sets, so it reads them without the lock.
  const ProcessSets& sets() const { return sets_; }
  /// Appends this rank's operation for each decision, or null where it holds none.
  void find_open(const FusedDecisions& decisions, std::vector<Handle>& operations) const;
  /// Completes the operations that ran, and follows a change of the sets, a departure, a timeout, a deadlock
  /// or the end of a join. That is one step, so a caller that sees its operation done also sees the change.
  void finish(const Decision& decision, std::span<const Handle> operations);
  /// Completes a blocking collective that has succeeded on all members, and frees its name.
  void finish(Operation& operation);
  /// Fails all open operations, and all later submissions, with `reason`.
  void close(const Error& reason);

  // For the watchdog and the timeline.

  std::vector<Handle> open_operations() const;
  /// Adds `elapsed` to the open operations' waits, and returns the longest, preferring those past their time
  /// limit. `has_progressed` says that this rank has run something meanwhile; then only an operation on which
  /// a caller is blocked is held up. Those that pass their time limit are announced.
  std::optional<Overdue> age(Duration elapsed, bool has_progressed);
  RequestStatus status_of(const Key& key) const;

 private:
  // All of these need the lock.
  const ProcessSet& usable_set(int set) const;
  void require_possible(const Request& request) const;
  std::optional<Error> error_for(int set) const;
  std::optional<Error> error_for(const Request& request) const;
  void use_up_time(Operation& operation, Duration elapsed);
  void run_callbacks(std::unique_lock<std::mutex>& lock);
  void enqueue(const Handle& operation);
  void announce(Announcement announcement);
  void announce_unblocked();
  Handle open_operation(const Key& key) const;
  std::vector<Handle> list_open() const;
  void complete(Operation& operation, std::optional<Error> error);
  void apply(const Decision& decision);
  void forget_set(int set);
  template <class ErrorFor>
  void fail_open(const ErrorFor& error_of);

  const int rank_;
  const int size_;
  mutable std::mutex mutex_;
  ProcessSets sets_;
  std::unordered_map<Key, Handle, Key::Hash> operations_;
  PendingMemory memory_;
  std::vector<Announcement> announcements_;
  const Operation* blocked_on_ = nullptr;
  uint64_t submitted_ = 0;
  std::map<std::pair<int, Kind>, uint64_t> serials_;
  std::map<int, Duration> time_limits_;
  /// The groups that this rank has left, until that is decided. Their earlier calls may still complete.
  std::set<int> leaving_;
  std::vector<std::function<void()>> due_callbacks_;
  std::optional<Error> deadlock_;
  std::optional<Error> closing_reason_;
  std::vector<Term> departure_terms_;

  // Written under the lock, and read without it.
  std::atomic<size_t> open_count_ = 0;
  std::atomic<uint64_t> join_count_ = 0;
  std::atomic<bool> has_announcements_ = false;
};

}  // namespace hvd::core
