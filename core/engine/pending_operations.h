#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/engine/operation.h"
#include "core/monitor/watchdog.h"
#include "core/negotiation/process_sets.h"

namespace hvd::core {

/// One rank's books: its open operations, the names in use and the process sets. Not thread-safe.
class PendingOperations {
 public:
  PendingOperations(int rank, int size) : rank_(rank), sets_(size) {}

  /// The ranks of a set that this rank may submit to. Throws if there is none such.
  const RankSet& members_for_submission(int set) const;
  const ProcessSets& sets() const { return sets_; }

  /// Numbers an unnamed operation and queues it. Throws if its name is in use, and then counts nothing.
  void admit(const Handle& operation);
  void take_queued(std::vector<Announcement>& announcements);

  /// Null if this rank holds no such operation.
  Handle find_open(const Key& key) const;
  void complete(Operation& operation, std::optional<Error> error = std::nullopt);
  /// Frees the name, at once or when the operation is done.
  void release(Operation& operation);
  size_t open_count() const { return open_count_; }
  std::vector<Handle> open_operations() const;

  /// Tells the negotiator that this rank can do nothing until `operation` is decided. A later submission
  /// takes that back.
  void claim_wait(const Operation& operation, std::string line);
  void withdraw_wait();
  bool claims_wait() const { return claimed_ != nullptr; }

  /// Adds `elapsed` to the open operations' waits, and returns the longest. `has_progressed`: this rank has
  /// run something meanwhile, so only an operation on which a caller is blocked counts as held up.
  std::optional<Overdue> age(Duration elapsed, bool has_progressed);
  Standing standing(const Key& key) const;

  /// Follows a change of the sets, a departure, a deadlock or the end of a join, and fails what can no longer
  /// complete.
  void apply(const Decision& decision);
  /// How many times all ranks have joined.
  uint64_t join_count() const { return join_count_; }

  /// Fails all open operations, and all later submissions, with `reason`.
  void close(const Error& reason);
  const std::optional<Error>& closing_reason() const { return closing_reason_; }

 private:
  std::optional<Error> obstacle_for(int set) const;
  template <class ErrorFor>
  void fail_open(const ErrorFor& error_for);

  int rank_;
  ProcessSets sets_;
  std::unordered_map<Key, Handle, Key::Hash> operations_;
  std::vector<Announcement> queue_;
  const Operation* claimed_ = nullptr;
  std::map<std::pair<int, Kind>, uint64_t> serials_;
  size_t open_count_ = 0;
  uint64_t join_count_ = 0;
  std::optional<Error> deadlock_;
  std::optional<Error> closing_reason_;
};

}  // namespace hvd::core
