#include "core/negotiation/negotiator.h"

#include <algorithm>

#include "core/negotiation/plausibility.h"
#include "core/negotiation/validation.h"

namespace hvd::core {

RankSet Negotiator::Pending::holders() const {
  RankSet ranks;
  for (const Announcement& claim : claims) ranks.add(claim.ranks);
  return ranks;
}

void Negotiator::receive(Announcement announcement, Batch& decided) {
  require_plausible(announcement, size_);
  const Request& request = *announcement.key.request;
  if (request.kind == Kind::kLeave) {
    record({.key = announcement.key, .value = announcement.ranks.first()}, decided);
    return;
  }
  // Its sender fails such a request itself, when it learns of the deadlock, removal or departure.
  if (is_deadlocked_) return;
  if (request.kind == Kind::kWaiting) return note_wait(announcement, decided);
  if (sets_.find_whole(request.set) == nullptr) return;
  if (request.kind == Kind::kJoin) return join(announcement, decided);

  const auto [entry, is_new] = pending_.try_emplace(announcement.key);
  Pending& pending = entry->second;
  if (is_new) pending.arrival = arrivals_++;
  pending.count += announcement.ranks.size();
  const int last = announcement.last;
  merge(std::move(announcement), pending.claims);
  decide_if_ready(entry, last, decided);
}

void Negotiator::note_wait(const Announcement& claim, Batch& decided) {
  const bool is_repeated = !claim.ranks.within(waits_.blocked()).empty();
  waits_.remove(claim.ranks);
  const std::optional<Key> awaited = awaited_in(claim);
  if (!awaited) return;
  // The decision may have crossed the claim on its way, and others may have used the name again since.
  const auto entry = pending_.find(*awaited);
  const RankSet holders = entry != pending_.end()                 ? entry->second.holders()
                          : awaited->request->kind == Kind::kJoin ? joined_
                                                                  : RankSet();
  if (!claim.ranks.without(holders).empty()) return;
  waits_.add(*awaited, claim);
  // Two ranks can close a cycle just before the others claim, and the error should list them all.
  if (!is_repeated && waits_.blocked().size() < size_) return;
  std::string deadlock = waits_.find_deadlock([this](const Key& key) { return missing_from(key); });
  if (deadlock.empty()) return;
  is_deadlocked_ = true;
  decided.push_back(
      {.key = withdraw_wait(0).key, .code = ErrorCode::kDeadlock, .objection = std::move(deadlock)});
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
  if (pending.claims.size() > 1) {
    decision.same_layout = false;
    decision.objection = find_mismatch(pending.claims);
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
  // A departure fails every join(), so those ranks speak for themselves again.
  if (kind == Kind::kLeave) joined_ = {};
  // Ranks in join() always object to a removal, so `join` never loses an entry under its feet.
  if (decision.objection.empty() && (kind == Kind::kRemoveSet || kind == Kind::kLeave)) {
    std::erase_if(pending_, [&](const auto& entry) { return !sets_.find_whole(entry.first.request->set); });
  }
  decided.push_back(std::move(decision));
}

}  // namespace hvd::core
