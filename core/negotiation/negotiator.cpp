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
  // removal of the set or the departure.
  if (is_deadlocked_) return;
  if (request.kind == Kind::kWaiting) return record_blocked(announcement, decided);
  if (sets_.find_whole(request.set) == nullptr) return;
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

void Negotiator::record_blocked(const Announcement& blocked, Batch& decided) {
  const bool is_repeated = !blocked.ranks.within(waits_.blocked()).empty();
  waits_.remove(blocked.ranks);
  const std::optional<Key> awaited = awaited_in(blocked);
  if (!awaited) return;
  // The awaited request may have been decided while this announcement travelled, and other ranks may have
  // used its name again since. Then the rank is not blocked.
  const auto entry = pending_.find(*awaited);
  const RankSet holders = entry != pending_.end()                 ? entry->second.holders()
                          : awaited->request->kind == Kind::kJoin ? joined_
                                                                  : RankSet();
  if (!blocked.ranks.without(holders).empty()) return;
  waits_.add(*awaited, blocked);
  // Two ranks can form a cycle just before the others announce that they are blocked. The error should list
  // them all, so wait until all have announced, or one has for the second time.
  if (!is_repeated && waits_.blocked().size() < size_) return;
  std::string deadlock = waits_.find_deadlock([this](const Key& key) { return missing_from(key); });
  if (deadlock.empty()) return;
  is_deadlocked_ = true;
  decided.push_back(
      {.key = unblocked_announcement(0).key, .code = ErrorCode::kDeadlock, .objection = std::move(deadlock)});
}

RankSet Negotiator::missing_from(const Key& key) const {
  const RankSet* members = sets_.find_whole(key.request->set);
  if (members == nullptr) return {};
  const auto entry = pending_.find(key);
  return members->without(joined_).without(entry == pending_.end() ? RankSet() : entry->second.holders());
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
  const RankSet& members = *sets_.find(entry->first.request->set);
  RankSet absent;
  if (pending.count < members.size()) {
    if (joined_.empty()) return;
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
  if (request.kind == Kind::kAgreement) decision.value = ++agreements_;
  if (request.kind != Kind::kAddSet) return;
  for (const auto& [id, members] : sets_.all()) {
    if (members != request.members) continue;
    return object(ErrorCode::kInvalidArgument, "process set ", id, " already holds ", members.to_string(),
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
  // A set is never removed while a rank is in join(), so this erases no entry that `join` is looping over.
  if (decision.objection.empty() && (kind == Kind::kRemoveSet || kind == Kind::kLeave)) {
    std::erase_if(pending_, [&](const auto& entry) { return !sets_.find_whole(entry.first.request->set); });
  }
  decided.push_back(std::move(decision));
}

}  // namespace hvd::core
