#include "core/negotiation/negotiator.h"

#include <algorithm>

#include "core/negotiation/validation.h"

namespace hvd::core {

RankSet Negotiator::Pending::holders() const {
  RankSet ranks;
  for (const Announcement& claim : claims) ranks.add(claim.ranks);
  return ranks;
}

void Negotiator::receive(Announcement announcement, Batch& decided) {
  const Request& request = *announcement.key.request;
  if (request.kind == Kind::kLeave) {
    record({.key = announcement.key, .value = announcement.ranks.first()}, decided);
    return;
  }
  // Its sender fails such a request itself, when it learns of the removal or the departure.
  if (sets_.find_whole(request.set) == nullptr) return;
  if (request.kind == Kind::kJoin) return join(announcement, decided);

  const auto [entry, is_new] = pending_.try_emplace(announcement.key);
  Pending& pending = entry->second;
  if (is_new) pending.arrival = arrivals_++;
  pending.count += announcement.ranks.size();
  merge(std::move(announcement), pending.claims);
  decide_if_ready(entry, decided);
}

void Negotiator::join(const Announcement& announcement, Batch& decided) {
  joined_.add(announcement.ranks);
  std::vector<Table::iterator> entries;
  for (auto entry = pending_.begin(); entry != pending_.end(); ++entry) entries.push_back(entry);
  std::ranges::sort(entries, {}, [](Table::iterator entry) { return entry->second.arrival; });
  for (const auto entry : entries) decide_if_ready(entry, decided);
  if (joined_.size() < size_) return;
  joined_ = {};
  record({.key = announcement.key, .value = announcement.ranks.first()}, decided);
}

void Negotiator::decide_if_ready(Table::iterator entry, Batch& decided) {
  const Pending& pending = entry->second;
  const RankSet& members = *sets_.find(entry->first.request->set);
  RankSet absent;
  if (pending.count < members.size()) {
    if (joined_.empty()) return;
    absent = members.without(pending.holders());
    if (!absent.without(joined_).empty()) return;
  }
  Decision decision{.key = entry->first, .absent = std::move(absent)};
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
  // A departure fails every join(), so those ranks speak for themselves again.
  if (kind == Kind::kLeave) joined_ = {};
  // Ranks in join() always object to a removal, so `join` never loses an entry under its feet.
  if (decision.objection.empty() && (kind == Kind::kRemoveSet || kind == Kind::kLeave)) {
    std::erase_if(pending_, [&](const auto& entry) { return !sets_.find_whole(entry.first.request->set); });
  }
  decided.push_back(std::move(decision));
}

}  // namespace hvd::core
