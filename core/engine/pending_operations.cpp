#include "core/engine/pending_operations.h"

#include "core/engine/limits.h"
#include "core/negotiation/waits.h"

namespace hvd::core {

std::optional<Error> PendingOperations::obstacle_for(int set) const {
  if (closing_reason_) return closing_reason_;
  if (deadlock_) return deadlock_;
  const RankSet* members = sets_.find(set);
  if (members == nullptr) {
    return Error(ErrorCode::kInvalidArgument,
                 cat("process set ", set, " has been removed or was never added. Use add_process_set()."));
  }
  const int departed = sets_.first_to_leave(*members);
  if (departed < 0) return std::nullopt;
  return Error(ErrorCode::kPeerLost,
               cat("Horovod has been shut down: rank ", departed,
                   " has left the job. If it raised, its own output says why. If it only ran out of data "
                   "first, call join() at the end of the loop on every rank."),
               departed);
}

const RankSet& PendingOperations::members_for_submission(int set) const {
  if (const auto obstacle = obstacle_for(set)) throw Error(*obstacle);
  const RankSet& members = *sets_.find(set);
  if (members.contains(rank_)) return members;
  fail(ErrorCode::kInvalidArgument, "rank ", rank_, " is not a member of the provided process set (",
       members.to_string(), "). Call this only where process_set.included() is true.");
}

void PendingOperations::admit(const Handle& operation) {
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
  operation->forgotten = operation->forgotten || key.request->name.empty();
  withdraw_wait();
  queue_.push_back({key, {rank_}, rank_});
  ++open_count_;
}

void PendingOperations::take_queued(std::vector<Announcement>& announcements) {
  announcements.clear();
  announcements.swap(queue_);
}

void PendingOperations::claim_wait(const Operation& operation, std::string line) {
  if (operation.is_done()) return;
  queue_.push_back(core::claim_wait(rank_, operation.key, std::move(line)));
  claimed_ = &operation;
}

void PendingOperations::withdraw_wait() {
  if (std::exchange(claimed_, nullptr) != nullptr) queue_.push_back(core::withdraw_wait(rank_));
}

std::optional<Overdue> PendingOperations::age(Duration elapsed, bool has_progressed) {
  const Operation* longest = nullptr;
  for (const auto& [key, operation] : operations_) {
    if (operation->is_done() || operation->state == Operation::State::kDetached) continue;
    // A rank in join() is served for as long as the others train.
    const bool is_held_up = !has_progressed || (operation->waiters > 0 && key.request->kind != Kind::kJoin);
    operation->waited = is_held_up ? operation->waited + elapsed : Duration{};
    const auto urgency = [](const Operation& open) { return std::pair(open.waited, open.waiters); };
    if (longest == nullptr || urgency(*operation) > urgency(*longest)) longest = operation.get();
  }
  const RankSet* members = longest == nullptr ? nullptr : sets_.find(longest->key.request->set);
  if (members == nullptr) return std::nullopt;
  return Overdue{longest->key, longest->waited, *members};
}

Standing PendingOperations::standing(const Key& key) const {
  Standing standing{.has_submitted = find_open(key) != nullptr};
  for (const Handle& open : open_operations()) {
    if (open->key.request->kind == Kind::kJoin) standing.has_submitted = true;
    if (open->waiters > 0) standing.waits_in = open->key.label();
  }
  return standing;
}

std::vector<Handle> PendingOperations::open_operations() const {
  std::vector<Handle> open;
  for (const auto& [key, operation] : operations_) {
    if (!operation->is_done()) open.push_back(operation);
  }
  return open;
}

Handle PendingOperations::find_open(const Key& key) const {
  const auto entry = operations_.find(key);
  return entry == operations_.end() || entry->second->is_done() ? nullptr : entry->second;
}

void PendingOperations::complete(Operation& operation, std::optional<Error> error) {
  operation.error = std::move(error);
  --open_count_;
  if (claimed_ == &operation) claimed_ = nullptr;
  if (operation.forgotten) operations_.erase(operation.key);
  operation.state.store(Operation::State::kDone);
}

void PendingOperations::release(Operation& operation) {
  if (operation.is_done() && !operation.forgotten) operations_.erase(operation.key);
  operation.forgotten = true;
}

template <class ErrorFor>
void PendingOperations::fail_open(const ErrorFor& error_for) {
  for (const Handle& operation : open_operations()) {
    if (const std::optional<Error> error = error_for(*operation->key.request)) {
      complete(*operation,
               Error(error->code(), cat(operation->key.label(), ": ", error->what()), error->peer()));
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
    fail_open([&](const Request& open) {
      return open.kind == Kind::kLeave ? std::nullopt : obstacle_for(open.set);
    });
  }
}

void PendingOperations::close(const Error& reason) {
  if (!closing_reason_) closing_reason_ = reason;
  queue_.clear();
  fail_open([&](const Request&) { return closing_reason_; });
}

}  // namespace hvd::core
