#include "core/negotiation/negotiator.h"

#include <algorithm>

#include "core/negotiation/validation.h"

namespace hvd::core {

RankSet Negotiator::Pending::holders() const {
  RankSet ranks;
  for (const Announcement& variant : variants) ranks.add(variant.ranks);
  return ranks;
}

void Negotiator::receive(Announcement announcement, Batch& decided) {
  require_plausible(announcement, size_);
  const Request& request = *announcement.key.request;
  if (request.kind == Kind::kLeave) return leave(announcement, decided);
  // A request that can never complete is dropped here. Its sender fails it on learning of the deadlock, the
  // removal of the set, the timeout or the departure.
  if (is_deadlocked_) return;
  if (request.kind == Kind::kWaiting) return record_blocked(announcement, decided);
  if (request.kind == Kind::kTimeout) return time_out(announcement, decided);
  if (request.kind == Kind::kLeaveGroup)
    return record({.key = announcement.key, .value = announcement.last}, decided);
  if (!sets_.can_complete(request)) return;
  if (is_point_to_point(request.kind)) return match(std::move(announcement), decided);
  if (request.kind == Kind::kJoin) return join(announcement, decided);

  const auto [entry, is_new] = pending_.try_emplace(announcement.key);
  Pending& pending = entry->second;
  if (is_new) pending.arrival = arrivals_++;
  pending.count += announcement.ranks.size();
  const int last = announcement.last;
  merge(std::move(announcement), pending.variants);
  decide_if_ready(entry, last, decided);
}

/// The decision keeps only the terms that contradict an earlier departure, each with that rank as its value.
void Negotiator::leave(const Announcement& announcement, Batch& decided) {
  const int rank = announcement.ranks.first();
  Request request = *announcement.key.request;
  for (const Term& term : std::exchange(request.terms, {})) {
    FinalValue& first = final_values_.try_emplace(term.subject, FinalValue{term.value, rank}).first->second;
    if (first.value != term.value && !std::exchange(first.was_contradicted, true)) {
      request.terms.push_back({term.subject, cat(first.rank)});
    }
  }
  record(
      {.key = {std::make_shared<const Request>(std::move(request)), announcement.key.serial}, .value = rank},
      decided);
}

void Negotiator::match(Announcement announcement, Batch& decided) {
  // Another thread of a rank may still submit while that rank is leaving.
  if (sets_.has_left(announcement.last, announcement.key.request->set)) return;
  const auto match = messages_.add(std::move(announcement));
  if (!match) return;
  const std::string objection = find_message_mismatch(match->send, match->receive);
  record({.key = match->send.key, .value = match->send.last, .objection = objection}, decided);
  record({.key = match->receive.key, .value = match->send.last, .objection = objection}, decided);
}

/// The request may have been decided while the announcement travelled, and other ranks may have used its name
/// again since.
std::optional<Key> Negotiator::find_awaited(const Announcement& waiting) const {
  std::optional<Key> awaited = awaited_in(waiting);
  if (!awaited) return std::nullopt;
  RankSet holders = awaited->request->kind == Kind::kJoin ? joined_ : RankSet();
  if (const auto entry = pending_.find(*awaited); entry != pending_.end()) {
    holders = entry->second.holders();
    if (entry->first.request->flat || awaited->request->kind == Kind::kAddGroup) {
      // Their labels need the members. Another rank may have made another kind of call.
      Request request = *entry->first.request;
      request.kind = awaited->request->kind;
      awaited->request = std::make_shared<const Request>(std::move(request));
    }
  } else if (const Announcement* message = messages_.find(*awaited)) {
    holders = message->ranks;
    awaited = message->key;
  }
  return waiting.ranks.without(holders).empty() ? awaited : std::nullopt;
}

/// A set's later requests would not match any more, so the set ends. A new group only fails where it is
/// awaited.
void Negotiator::time_out(const Announcement& overdue, Batch& decided) {
  const std::optional<Key> awaited = find_awaited(overdue);
  if (!awaited) return;
  const RankSet missing = missing_from(*awaited);
  Decision decision{.key = overdue.key,
                    .code = ErrorCode::kTimeout,
                    .objection = cat("Timed out after ", overdue.key.request->terms[0].value,
                                     ", waiting for ", missing.to_string(), ". ")};
  if (awaited->request->kind == Kind::kAddGroup) {
    decision.key = *awaited;
    decision.absent = missing;
    decision.objection = cat(awaited->label(), ": ", decision.objection,
                             "Every member must make the group, within its timeout.");
    pending_.erase(*awaited);
  } else {
    decision.objection += cat("That was rank ", overdue.last, "'s ", awaited->label(),
                              ", and it has ended the group. If such a wait is normal, raise the timeout.");
  }
  record(std::move(decision), decided);
}

void Negotiator::record_blocked(const Announcement& blocked, Batch& decided) {
  const bool is_repeated = !blocked.ranks.within(waits_.blocked()).empty();
  waits_.remove(blocked.ranks);
  const std::optional<Key> awaited = find_awaited(blocked);
  if (!awaited) return;
  waits_.add(*awaited, blocked);
  // Two ranks can form a cycle just before the others announce that they are blocked. The error should list
  // them all, so wait until all have announced, or one has for the second time.
  if (!is_repeated && waits_.blocked().size() < size_) return;
  std::string deadlock =
      waits_.find_deadlock([this](const Key& key) { return missing_from(key); }, sets_.present());
  if (deadlock.empty()) return;
  is_deadlocked_ = true;
  decided.push_back(
      {.key = unblocked_announcement(0).key, .code = ErrorCode::kDeadlock, .objection = std::move(deadlock)});
}

RankSet Negotiator::missing_from(const Key& key) const {
  const Request& request = *key.request;
  if (!sets_.can_complete(request)) return {};
  const RankSet& members = *sets_.members_of(request);
  if (const Announcement* message = messages_.find(key)) {
    if (request.target != kAnySource) return {request.target};
    return members.size() == 1 ? members
                               : sets_.remaining_in(*sets_.find(request.set)).without(message->ranks);
  }
  const auto entry = pending_.find(key);
  const RankSet missing = entry == pending_.end() ? members : members.without(entry->second.holders());
  return sets_.follows_join(request) ? missing.without(joined_) : missing;
}

void Negotiator::join(const Announcement& announcement, Batch& decided) {
  joined_.add(announcement.ranks);
  std::vector<Table::iterator> entries;
  for (auto entry = pending_.begin(); entry != pending_.end(); ++entry) entries.push_back(entry);
  std::ranges::sort(entries, {}, [](Table::iterator entry) { return entry->second.arrival; });
  for (const auto entry : entries) decide_if_ready(entry, announcement.last, decided);
  if (joined_.size() < size_) return;
  joined_ = {};
  record({.key = announcement.key, .value = announcement.ranks.first()}, decided);
}

void Negotiator::decide_if_ready(Table::iterator entry, int last, Batch& decided) {
  const Pending& pending = entry->second;
  const RankSet& members = *sets_.members_of(*entry->first.request);
  RankSet absent;
  if (pending.count < members.size()) {
    if (joined_.empty() || !sets_.follows_join(*entry->first.request)) return;
    absent = members.without(pending.holders());
    if (!absent.without(joined_).empty()) return;
  }
  Decision decision{.key = entry->first, .absent = std::move(absent), .value = last};
  judge(pending, decision);
  pending_.erase(entry);
  record(std::move(decision), decided);
}

void Negotiator::judge(const Pending& pending, Decision& decision) {
  const Request& request = *decision.key.request;
  const auto object = [&](ErrorCode code, const auto&... reason) {
    decision.code = code;
    decision.objection = cat(decision.key.label(), ": ", reason...);
  };
  if (pending.variants.size() > 1) {
    decision.same_layout = false;
    decision.objection = find_mismatch(pending.variants);
    if (!decision.objection.empty()) return;
  }
  if (!decision.absent.empty() && !request.joinable) {
    return object(ErrorCode::kUnsupported, "this is not supported with Join, and ",
                  decision.absent.to_string(), " called join(). Call join() on every rank first.");
  }
  RankSet full;
  for (const Announcement& variant : pending.variants) {
    if (variant.key.request->lacks_memory) full.add(variant.ranks);
  }
  if (!full.empty()) {
    decision.code = ErrorCode::kOutOfMemory;
    decision.objection = describe_lack_of_memory(decision.key, full);
    return;
  }
  if (request.flat) decision.objection = find_count_mismatch(pending.variants, *sets_.find(request.set));
  if (request.kind == Kind::kAgreement) decision.value = ++agreements_;
  if (request.kind == Kind::kAddGroup) decision.value = ++sets_added_;
  if (request.kind != Kind::kAddSet) return;
  for (const auto& [id, set] : sets_.all()) {
    if (set.is_group() || set.members != request.members) continue;
    return object(ErrorCode::kInvalidArgument, "process set ", id, " already holds ", set.members.to_string(),
                  ". Use that one: a duplicate is not allowed.");
  }
  decision.value = ++sets_added_;
}

void Negotiator::record(Decision decision, Batch& decided) {
  const Kind kind = decision.key.request->kind;
  sets_.apply(decision);
  waits_.remove(decision.key);
  // A departure fails every pending join(), so those ranks do not count as joined any more.
  if (kind == Kind::kLeave) joined_ = {};
  // A join() completes none of these kinds, so this erases no entry that `join` is looping over.
  if (cancels_requests(kind) || (kind == Kind::kRemoveSet && decision.objection.empty())) {
    std::erase_if(pending_, [&](const auto& entry) { return !sets_.can_complete(*entry.first.request); });
    messages_.drop_if([&](const Announcement& message) {
      const Request& request = *message.key.request;
      return !sets_.can_complete(request) || sets_.has_left(message.last, request.set);
    });
  }
  decided.push_back(std::move(decision));
}

}  // namespace hvd::core
