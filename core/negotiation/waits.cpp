#include "core/negotiation/waits.h"

namespace hvd::core {
namespace {

Announcement referring_to(const Key& awaited, Kind kind, int rank, std::string text, int tag = 0) {
  Request request{.kind = kind,
                  .set = awaited.request->set,
                  .name = awaited.request->name,
                  .target = static_cast<int>(awaited.request->kind),
                  .tag = tag,
                  .terms = {{.value = std::move(text)}}};
  return {{std::make_shared<const Request>(std::move(request)), awaited.serial}, {rank}, rank};
}

}  // namespace

Announcement blocked_announcement(int rank, const Key& awaited, std::string line, bool waits_for_any) {
  return referring_to(awaited, Kind::kWaiting, rank, std::move(line), waits_for_any ? 1 : 0);
}

Announcement timeout_announcement(int rank, const Key& awaited, Duration limit) {
  return referring_to(awaited, Kind::kTimeout, rank, in_seconds(limit));
}

Announcement timeout_warning(int rank) {
  return {{std::make_shared<const Request>(Request{.kind = Kind::kTimeout})}, {rank}, rank};
}

Announcement unblocked_announcement(int rank) {
  return {{std::make_shared<const Request>(Request{.kind = Kind::kWaiting})}, {rank}, rank};
}

std::optional<Key> awaited_in(const Announcement& blocked) {
  const Request& request = *blocked.key.request;
  if (request.terms.empty() || request.target < 0 || request.target > static_cast<int>(Kind::kJoin))
    return std::nullopt;
  Request awaited{.kind = static_cast<Kind>(request.target), .set = request.set, .name = request.name};
  return Key{std::make_shared<const Request>(std::move(awaited)), blocked.key.serial};
}

void Waits::add(const Key& awaited, const Announcement& blocked) {
  const std::string& line = blocked.key.request->terms.at(0).value;
  const bool waits_for_any = blocked.key.request->tag != 0;
  auto same = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.key == awaited && entry.line == line && entry.waits_for_any == waits_for_any;
  });
  if (same == entries_.end()) same = entries_.insert(same, {awaited, line, waits_for_any, {}});
  same->ranks.add(blocked.ranks);
}

void Waits::remove(const RankSet& ranks) {
  for (Entry& entry : entries_) entry.ranks = entry.ranks.without(ranks);
  std::erase_if(entries_, [](const Entry& entry) { return entry.ranks.empty(); });
}

RankSet Waits::blocked() const {
  RankSet ranks;
  for (const Entry& entry : entries_) ranks.add(entry.ranks);
  return ranks;
}

std::string Waits::find_deadlock(const Missing& missing, const RankSet& present) const {
  std::vector<std::pair<const Entry*, RankSet>> stuck;
  stuck.reserve(entries_.size());
  for (const Entry& entry : entries_) stuck.emplace_back(&entry, missing(entry.key));
  // A rank that waits only for ranks which are not blocked will go on, so it is not blocked either.
  RankSet blocked;
  for (size_t freed = 1; freed > 0;) {
    blocked = {};
    for (const auto& wait : stuck) blocked.add(wait.first->ranks);
    freed = std::erase_if(stuck, [&](const auto& wait) {
      // Its other requests are not known here, so any rank that runs might complete one.
      if (wait.first->waits_for_any && !present.without(blocked).empty()) return true;
      const bool needs_only_one = wait.first->key.request->target == kAnySource;
      return wait.second.within(blocked).empty() || (needs_only_one && !wait.second.without(blocked).empty());
    });
  }
  if (stuck.empty()) return "";

  std::ranges::sort(stuck, {}, [](const auto& wait) { return wait.first->ranks.first(); });
  std::string text = "deadlock: these ranks wait for each other.\n";
  for (const auto& [entry, absent] : stuck) {
    text += cat("  ", entry->ranks.to_string(), entry->ranks.size() == 1 ? " waits" : " wait", " in ",
                entry->key.label(), entry->line.empty() ? "" : " at ", entry->line, ", for ",
                absent.within(blocked).to_string(), "\n");
  }
  const bool are_messages = std::ranges::all_of(
      stuck, [](const auto& wait) { return is_point_to_point(wait.first->key.request->kind); });
  text += are_messages
              ? "A send waits for its receive, which needs the same tag. Let one side receive first, or "
                "start both asynchronously before you wait. "
              : "Make the same calls on every rank, in the same order; a call under `if rank == 0` is "
                "the usual cause. ";
  return text + "If another thread was going to submit later, set HVDCPP_CHECK_DEADLOCK=off.";
}

}  // namespace hvd::core
