#include "core/engine/pending_operations.h"

#include "core/negotiation/waits.h"

namespace hvd::core {
namespace {

Error removed_set_error(int set) {
  return {ErrorCode::kInvalidArgument,
          cat("process set ", set, " has been removed or was never added. Use add_process_set().")};
}

}  // namespace

/// Why the set cannot be used at all, if that is so.
std::optional<Error> PendingOperations::error_for(int set) const {
  if (closing_reason_) return closing_reason_;
  if (deadlock_) return deadlock_;
  const ProcessSet* found = sets_.find(set);
  if (found != nullptr && !found->left.contains(rank_)) return std::nullopt;
  return removed_set_error(set);
}

/// Why the request can never complete, if that is so.
std::optional<Error> PendingOperations::error_for(const Request& request) const {
  if (auto error = error_for(request.set)) return error;
  const std::string& timeout = sets_.find(request.set)->timeout;
  if (!timeout.empty()) return Error(ErrorCode::kTimeout, timeout);
  const int departed = sets_.lost_rank(request);
  if (departed < 0) return std::nullopt;
  if (sets_.present().contains(departed)) {
    return Error(ErrorCode::kPeerLost,
                 cat("rank ", departed,
                     " has destroyed this group. Make the same calls on all its members before that."));
  }
  const char* advice =
      sets_.follows_join(request)
          ? "If it only ran out of data first, call join() at the end of the loop on every rank."
          : "If not, it ended without making its part of this call, or without waiting for it.";
  return Error::shutdown(
      ErrorCode::kPeerLost,
      cat("rank ", departed, " has left the job. If it raised, its own output says why. ", advice), departed);
}

void PendingOperations::require_possible(const Request& request) const {
  const std::optional<Error> error = error_for(request);
  if (!error) return;
  throw error->code() == ErrorCode::kTimeout ? error->in_operation(request.title()) : Error(*error);
}

const ProcessSet& PendingOperations::usable_set(int set) const {
  if (const auto error = error_for(set)) throw Error(*error);
  if (leaving_.contains(set)) throw removed_set_error(set);
  const ProcessSet& found = *sets_.find(set);
  if (found.members.contains(rank_)) return found;
  fail(ErrorCode::kInvalidArgument, "rank ", rank_, " is not a member of the provided process set (",
       found.members.to_string(), "). Call this only where process_set.included() is true.");
}

RankSet PendingOperations::members(int set) const {
  const std::scoped_lock lock(mutex_);
  const RankSet& members = usable_set(set).members;
  require_possible({.set = set});
  return members;
}

void PendingOperations::set_time_limit(int set, Duration limit) {
  const std::scoped_lock lock(mutex_);
  time_limits_[set] = limit;
}

std::optional<RankSet> PendingOperations::find_members(int set) const {
  const std::scoped_lock lock(mutex_);
  const ProcessSet* found = sets_.find(set);
  return found == nullptr ? std::nullopt : std::optional(found->members);
}

RankSet PendingOperations::present() const {
  const std::scoped_lock lock(mutex_);
  return closing_reason_ ? RankSet() : sets_.present();
}

void PendingOperations::enqueue(const Handle& operation) {
  Key& key = operation->key;
  if (operations_.size() >= kMostPendingRequests && moves_tensors(key.request->kind)) {
    fail(ErrorCode::kInvalidArgument, name_of(key.request->kind), ": ", operations_.size(),
         " requests are pending, which is the limit. Synchronize the earlier ones first.");
  }
  if (key.request->name.empty()) key.serial = serials_[{key.request->set, key.scope()}]++;
  if (is_point_to_point(key.request->kind)) key.serial = key.serial * size_ + rank_;
  if (operation->time_limit == Duration()) {
    const auto limit = time_limits_.find(key.request->set);
    if (limit != time_limits_.end()) operation->time_limit = limit->second;
  }
  if (!operations_.emplace(key, operation).second) {
    fail(ErrorCode::kInvalidArgument, key.label(),
         " has the same name as another tensor that is still pending. Synchronize that one first, or pick "
         "another name.");
  }
  if (key.request->name.empty()) operation->is_released = true;
  if (operation->is_asynchronous) memory_.add(operation);
  announce_unblocked();
  ++open_count_;
  ++submitted_;
  announce({key, {rank_}, rank_});
}

bool PendingOperations::is_open() const {
  const std::scoped_lock lock(mutex_);
  return !closing_reason_;
}

void PendingOperations::add_to_departure(Term term) {
  // A search over hyperparameters may use thousands of optimizers, and an announcement should stay small.
  constexpr size_t kMostTerms = 32;
  const std::scoped_lock lock(mutex_);
  if (departure_terms_.size() == kMostTerms) departure_terms_.erase(departure_terms_.begin());
  departure_terms_.push_back(std::move(term));
}

Handle PendingOperations::admit_leave() {
  const std::scoped_lock lock(mutex_);
  if (closing_reason_) return nullptr;
  Handle operation = operation_for({.kind = Kind::kLeave, .terms = departure_terms_});
  enqueue(operation);
  return operation;
}

void PendingOperations::leave_group(int set) {
  const std::scoped_lock lock(mutex_);
  if (error_for(set) || !leaving_.insert(set).second) return;
  const Key key{std::make_shared<const Request>(Request{.kind = Kind::kLeaveGroup, .set = set})};
  announce({key, {rank_}, rank_});
}

void PendingOperations::release(Operation& operation) {
  const std::scoped_lock lock(mutex_);
  if (operation.is_done() && !operation.is_released) operations_.erase(operation.key);
  operation.is_released = true;
  if (!memory_.empty()) memory_.remove(operation);
}

void PendingOperations::on_completion(Operation& operation, std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!operation.is_done()) return operation.callbacks.push_back(std::move(callback));
  lock.unlock();
  callback();
}

void PendingOperations::run_callbacks(std::unique_lock<std::mutex>& lock) {
  if (due_callbacks_.empty()) return;
  const auto callbacks = std::exchange(due_callbacks_, {});
  lock.unlock();
  for (const auto& callback : callbacks) callback();
}

void PendingOperations::announce(Announcement announcement) {
  announcements_.push_back(std::move(announcement));
  has_announcements_ = true;
}

void PendingOperations::take_announcements(std::vector<Announcement>& announcements) {
  announcements.clear();
  if (!has_announcements_) return;
  const std::scoped_lock lock(mutex_);
  has_announcements_.store(false, std::memory_order_relaxed);
  announcements.swap(announcements_);
}

void PendingOperations::add_waiter(Operation& operation) {
  const std::scoped_lock lock(mutex_);
  ++operation.waiters;
}

void PendingOperations::remove_waiter(Operation& operation) {
  const std::scoped_lock lock(mutex_);
  --operation.waiters;
  announce_unblocked();
}

void PendingOperations::announce_blocked(const Operation& operation, std::string line,
                                         const std::atomic<bool>& other_callers, bool waits_for_any) {
  const std::scoped_lock lock(mutex_);
  if (operation.is_done() || other_callers) return;
  announce(blocked_announcement(rank_, operation.key, std::move(line), waits_for_any));
  blocked_on_ = &operation;
}

void PendingOperations::announce_running() {
  const std::scoped_lock lock(mutex_);
  announce_unblocked();
}

void PendingOperations::announce_unblocked() {
  if (std::exchange(blocked_on_, nullptr) != nullptr) announce(unblocked_announcement(rank_));
}

bool PendingOperations::is_announced_as_blocked() const {
  const std::scoped_lock lock(mutex_);
  return blocked_on_ != nullptr;
}

uint64_t PendingOperations::change_count() const {
  const std::scoped_lock lock(mutex_);
  return 2 * submitted_ - open_count_;
}

Handle PendingOperations::open_operation(const Key& key) const {
  const auto entry = operations_.find(key);
  return entry == operations_.end() || entry->second->is_done() ? nullptr : entry->second;
}

void PendingOperations::find_open(const FusedDecisions& decisions, std::vector<Handle>& operations) const {
  const std::scoped_lock lock(mutex_);
  for (const Decision* decision : decisions) operations.push_back(open_operation(decision->key));
}

void PendingOperations::complete(Operation& operation, std::optional<Error> error) {
  if (error) operation.error = std::move(error);
  std::ranges::move(std::exchange(operation.callbacks, {}), std::back_inserter(due_callbacks_));
  --open_count_;
  if (blocked_on_ == &operation) blocked_on_ = nullptr;
  if (operation.is_released) operations_.erase(operation.key);
  operation.state.store(Operation::State::kDone);
}

void PendingOperations::finish(const Decision& decision, std::span<const Handle> operations) {
  std::unique_lock lock(mutex_);
  for (const Handle& operation : operations) {
    if (!operation) continue;
    operation->value = decision.value;
    operation->absent = decision.absent.size();
    complete(*operation, decision.objection.empty()
                             ? std::nullopt
                             : std::optional(Error(decision.code, decision.objection)));
  }
  apply(decision);
  run_callbacks(lock);
}

void PendingOperations::finish(Operation& operation) {
  std::unique_lock lock(mutex_);
  operation.is_released = true;
  complete(operation, std::nullopt);
  run_callbacks(lock);
}

template <class ErrorFor>
void PendingOperations::fail_open(const ErrorFor& error_of) {
  for (const Handle& operation : list_open()) {
    if (const std::optional<Error> error = error_of(*operation->key.request)) {
      complete(*operation, error->in_operation(operation->key.label()));
    }
  }
}

void PendingOperations::apply(const Decision& decision) {
  const Request& request = *decision.key.request;
  sets_.apply(decision);
  if (request.kind == Kind::kJoin) {
    // Ranks that joined early made fewer calls, so all count from zero again.
    std::erase_if(serials_, [&](const auto& entry) {
      return sets_.follows_join({.kind = entry.first.second, .set = entry.first.first});
    });
    ++join_count_;
  }
  if (request.kind == Kind::kRemoveSet && decision.objection.empty()) forget_set(request.target);
  if (request.kind == Kind::kLeaveGroup && decision.value == rank_) {
    forget_set(request.set);
    const Error reason(ErrorCode::kInvalidArgument,
                       "this rank has destroyed the group while the call was pending. Wait for it first.");
    fail_open(
        [&](const Request& open) { return open.set == request.set ? std::optional(reason) : std::nullopt; });
  }
  if (request.kind == Kind::kWaiting) deadlock_.emplace(decision.code, decision.objection);
  if (request.kind == Kind::kRemoveSet || cancels_requests(request.kind)) {
    fail_open(
        [&](const Request& open) { return open.kind == Kind::kLeave ? std::nullopt : error_for(open); });
  }
}

void PendingOperations::forget_set(int set) {
  serials_.erase(serials_.lower_bound({set, Kind()}), serials_.lower_bound({set + 1, Kind()}));
  time_limits_.erase(set);
  leaving_.erase(set);
}

void PendingOperations::close(const Error& reason) {
  std::unique_lock lock(mutex_);
  if (!closing_reason_) closing_reason_ = reason;
  announcements_.clear();
  has_announcements_ = false;
  fail_open([&](const Request&) { return closing_reason_; });
  run_callbacks(lock);
}

std::vector<Handle> PendingOperations::list_open() const {
  std::vector<Handle> open;
  for (const auto& [key, operation] : operations_) {
    if (!operation->is_done()) open.push_back(operation);
  }
  return open;
}

std::vector<Handle> PendingOperations::open_operations() const {
  const std::scoped_lock lock(mutex_);
  return list_open();
}

void PendingOperations::use_up_time(Operation& operation, Duration elapsed) {
  // The warning must come early, since this rank may have come only shortly before another's limit.
  constexpr Duration kTimeToWarning = std::chrono::milliseconds(400);
  // Some of the first `elapsed` may have passed before the operation was submitted.
  const Duration before = operation.age.value_or(Duration());
  const Duration after = operation.age.emplace(operation.age ? before + elapsed : before);
  const auto passes = [&](Duration mark) { return before <= mark && mark < after; };
  const bool has_warned =
      !announcements_.empty() && announcements_.back().key.request->kind == Kind::kTimeout;
  if (!has_warned && passes(std::min(operation.time_limit / 2, kTimeToWarning)))
    announce(timeout_warning(rank_));
  if (passes(operation.time_limit))
    announce(timeout_announcement(rank_, operation.key, operation.time_limit));
}

std::optional<Overdue> PendingOperations::age(Duration elapsed, bool has_progressed) {
  const std::scoped_lock lock(mutex_);
  const Operation* longest = nullptr;
  for (const auto& [key, operation] : operations_) {
    if (operation->is_done() || operation->state == Operation::State::kDetached) continue;
    // A receive may be posted long before it is needed.
    if (is_point_to_point(key.request->kind) && operation->waiters == 0 &&
        operation->state == Operation::State::kPending) {
      continue;
    }
    if (operation->time_limit > Duration()) use_up_time(*operation, elapsed);
    // A rank in join() takes part in the others' all-reduces for as long as they train, which is no stall.
    const bool is_held_up = !has_progressed || (operation->waiters > 0 && key.request->kind != Kind::kJoin);
    operation->waited = is_held_up ? operation->waited + elapsed : Duration{};
    const auto urgency = [](const Operation& open) {
      const bool is_past_limit = open.time_limit > Duration() && open.waited > open.time_limit;
      return std::tuple(is_past_limit, open.waited, open.waiters);
    };
    if (longest == nullptr || urgency(*operation) > urgency(*longest)) longest = operation.get();
  }
  const RankSet* members = longest == nullptr ? nullptr : sets_.members_of(*longest->key.request);
  if (members == nullptr) return std::nullopt;
  const Request& request = *longest->key.request;
  const bool has_one_peer = is_point_to_point(request.kind) && request.target != kAnySource;
  return Overdue{longest->key, longest->waited, has_one_peer ? RankSet{request.target} : *members,
                 longest->time_limit};
}

RequestStatus PendingOperations::status_of(const Key& key) const {
  const std::scoped_lock lock(mutex_);
  RequestStatus status{.has_submitted = open_operation(key) != nullptr};
  for (const Handle& open : list_open()) {
    if (open->key.request->kind == Kind::kJoin && sets_.follows_join(*key.request))
      status.has_submitted = true;
    if (open->waiters > 0) status.waits_in = open->key.label();
  }
  return status;
}

}  // namespace hvd::core
