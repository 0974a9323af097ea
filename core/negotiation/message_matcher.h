#pragma once

#include <list>
#include <map>
#include <optional>
#include <tuple>

#include "core/negotiation/request.h"

namespace hvd::core {

/// The sends and the receives that have no partner yet. Each takes the oldest partner that fits it, so the
/// messages of one sender, receiver and tag arrive in the order in which they were sent.
class MessageMatcher {
 public:
  struct Match {
    Announcement send;
    Announcement receive;
  };

  /// Keeps the announcement, unless its partner is waiting.
  std::optional<Match> add(Announcement announcement) {
    const Request& request = *announcement.key.request;
    const bool is_send = request.kind == Kind::kSend;
    const int receiver = is_send ? request.target : announcement.last;
    const auto entry = queues_.try_emplace({request.set, receiver, request.tag}).first;
    Queue& queue = entry->second;
    const auto partner = std::ranges::find_if(queue, [&](const Announcement& other) {
      return is_send ? accepts(other, announcement) : accepts(announcement, other);
    });
    if (partner == queue.end()) {
      queue.push_back(std::move(announcement));
      return std::nullopt;
    }
    Match match{std::move(announcement), std::move(*partner)};
    if (!is_send) std::swap(match.send, match.receive);
    queue.erase(partner);
    if (queue.empty()) queues_.erase(entry);
    return match;
  }

  /// Null if it has been matched.
  const Announcement* find(const Key& key) const {
    for (const auto& [address, queue] : queues_) {
      const auto found = std::ranges::find(queue, key, &Announcement::key);
      if (found != queue.end()) return &*found;
    }
    return nullptr;
  }

  template <class Predicate>
  void drop_if(const Predicate& is_dropped) {
    for (auto& [address, queue] : queues_) queue.remove_if(is_dropped);
    std::erase_if(queues_, [](const auto& entry) { return entry.second.empty(); });
  }

 private:
  using Queue = std::list<Announcement>;

  static bool accepts(const Announcement& receive, const Announcement& send) {
    const Request& request = *receive.key.request;
    return request.kind == Kind::kReceive && send.key.request->kind == Kind::kSend &&
           (request.target == kAnySource || request.target == send.last);
  }

  /// By process set, receiver and tag.
  std::map<std::tuple<int, int, int>, Queue> queues_;
};

}  // namespace hvd::core
