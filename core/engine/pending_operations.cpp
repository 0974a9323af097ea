#include "core/engine/pending_operations.h"

#include "core/negotiation/waits.h"

namespace hvd::core {

/// Why no request of the set can complete, if that is so.
std::optional<Error> PendingOperations::error_for(int set) const {
  if (closing_reason_) return closing_reason_;
  if (deadlock_) return deadlock_;
  const RankSet* members = sets_.find(set);
  if (members == nullptr) {
    return Error(ErrorCode::kInvalidArgument,
                 cat("process set ", set, " has been removed or was never added. Use add_process_set()."));
  }
  const int departed = sets_.first_to_leave(*members);
  if (departed < 0) return std::nullopt;
  return Error::shutdown(
      ErrorCode::kPeerLost,
      cat("rank ", departed,
          " has left the job. If it raised, its own output says why. If it only ran out of data "
          "first, call join() at the end of the loop on every rank."),
      departed);
}

const RankSet& PendingOperations::usable_members(int set) const {
  if (const auto error = error_for(set)) throw Error(*error);
  const RankSet& members = *sets_.find(set);
  if (members.contains(rank_)) return members;
  fail(ErrorCode::kInvalidArgument, "rank ", rank_, " is not a member of the provided process set (",
       members.to_string(), "). Call this only where process_set.included() is true.");
}

RankSet PendingOperations::members(int set) const {
  const std::scoped_lock lock(mutex_);
  return usable_members(set);
}

bool PendingOperations::has_set(int set) const {
  const std::scoped_lock lock(mutex_);
  return sets_.find(set) != nullptr;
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
  if (!operations_.emplace(key, operation).second) {
    fail(ErrorCode::kInvalidArgument, key.label(),
         " has the same name as another tensor that is still pending. Synchronize that one first, or pick "
         "another name.");
  }
  if (key.request->name.empty()) operation->is_released = true;
  if (operation->is_asynchronous) memory_.add(operation);
  announce_unblocked();
  ++open_count_;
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

void PendingOperations::release(Operation& operation) {
  const std::scoped_lock lock(mutex_);
  if (operation.is_done() && !operation.is_released) operations_.erase(operation.key);
  operation.is_released = true;
  if (!memory_.empty()) memory_.remove(operation);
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
                                         const std::atomic<bool>& other_callers) {
  const std::scoped_lock lock(mutex_);
  if (operation.is_done() || other_callers) return;
  announce(blocked_announcement(rank_, operation.key, std::move(line)));
  blocked_on_ = &operation;
}

void PendingOperations::announce_unblocked() {
  if (std::exchange(blocked_on_, nullptr) != nullptr) announce(unblocked_announcement(rank_));
}

bool PendingOperations::is_announced_as_blocked() const {
  const std::scoped_lock lock(mutex_);
  return blocked_on_ != nullptr;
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
  operation.error = std::move(error);
  --open_count_;
  if (blocked_on_ == &operation) blocked_on_ = nullptr;
  if (operation.is_released) operations_.erase(operation.key);
  operation.state.store(Operation::State::kDone);
}

void PendingOperations::finish(const Decision& decision, std::span<const Handle> operations) {
  const std::scoped_lock lock(mutex_);
  for (const Handle& operation : operations) {
    if (!operation) continue;
    operation->value = decision.value;
    operation->absent = decision.absent.size();
    complete(*operation, decision.objection.empty()
                             ? std::nullopt
                             : std::optional(Error(decision.code, decision.objection)));
  }
  apply(decision);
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
    serials_.clear();
    ++join_count_;
  }
  if (request.kind == Kind::kRemoveSet && decision.objection.empty()) {
    std::erase_if(serials_, [&](const auto& entry) { return entry.first.first == request.target; });
  }
  if (request.kind == Kind::kWaiting) deadlock_.emplace(decision.code, decision.objection);
  if (request.kind == Kind::kRemoveSet || request.kind == Kind::kLeave || request.kind == Kind::kWaiting) {
    fail_open(
        [&](const Request& open) { return open.kind == Kind::kLeave ? std::nullopt : error_for(open.set); });
  }
}

void PendingOperations::close(const Error& reason) {
  const std::scoped_lock lock(mutex_);
  if (!closing_reason_) closing_reason_ = reason;
  announcements_.clear();
  has_announcements_ = false;
  fail_open([&](const Request&) { return closing_reason_; });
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

std::optional<Overdue> PendingOperations::age(Duration elapsed, bool has_progressed) {
  const std::scoped_lock lock(mutex_);
  const Operation* longest = nullptr;
  for (const auto& [key, operation] : operations_) {
    if (operation->is_done() || operation->state == Operation::State::kDetached) continue;
    // A rank in join() takes part in the others' all-reduces for as long as they train, which is no stall.
    const bool is_held_up = !has_progressed || (operation->waiters > 0 && key.request->kind != Kind::kJoin);
    operation->waited = is_held_up ? operation->waited + elapsed : Duration{};
    const auto urgency = [](const Operation& open) { return std::pair(open.waited, open.waiters); };
    if (longest == nullptr || urgency(*operation) > urgency(*longest)) longest = operation.get();
  }
  const RankSet* members = longest == nullptr ? nullptr : sets_.find(longest->key.request->set);
  if (members == nullptr) return std::nullopt;
  return Overdue{longest->key, longest->waited, *members};
}

RequestStatus PendingOperations::status_of(const Key& key) const {
  const std::scoped_lock lock(mutex_);
  RequestStatus status{.has_submitted = open_operation(key) != nullptr};
  for (const Handle& open : list_open()) {
    if (open->key.request->kind == Kind::kJoin) status.has_submitted = true;
    if (open->waiters > 0) status.waits_in = open->key.label();
  }
  return status;
}

}  // namespace hvd::core
