#include "core/negotiation/message_matcher.h"

namespace hvd::core {

std::optional<MessageMatcher::Match> MessageMatcher::add(Announcement announcement) {
  const Request& request = *announcement.key.request;
  const bool is_send = request.kind == Kind::kSend;
  const Address address{.set = request.set,
                        .receiver = is_send ? request.target : announcement.last,
                        .tag = request.tag,
                        .sender = is_send ? announcement.last : request.target};
  Table& partners = is_send ? receives_ : sends_;
  const auto partner = is_send ? receive_for(address) : send_for(address);
  if (partner == partners.end()) {
    (is_send ? sends_ : receives_).emplace(address, Waiting{arrivals_++, std::move(announcement)});
    return std::nullopt;
  }
  Match match{std::move(announcement), std::move(partner->second.announcement)};
  if (!is_send) std::swap(match.send, match.receive);
  partners.erase(partner);
  return match;
}

const Announcement* MessageMatcher::find(const Key& key) const {
  if (!is_point_to_point(key.request->kind)) return nullptr;
  for (const auto& [address, waiting] : key.request->kind == Kind::kSend ? sends_ : receives_) {
    if (waiting.announcement.key == key) return &waiting.announcement;
  }
  return nullptr;
}

MessageMatcher::Table::iterator MessageMatcher::oldest_at(Table& table, const Address& address) {
  const auto first = table.lower_bound(address);
  return first != table.end() && first->first == address ? first : table.end();
}

MessageMatcher::Table::iterator MessageMatcher::older(Table& table, Table::iterator first,
                                                      Table::iterator second) {
  if (first == table.end()) return second;
  return second == table.end() || first->second.arrival < second->second.arrival ? first : second;
}

MessageMatcher::Table::iterator MessageMatcher::receive_for(Address send) {
  const auto from_this_rank = oldest_at(receives_, send);
  send.sender = kAnySource;
  return older(receives_, from_this_rank, oldest_at(receives_, send));
}

MessageMatcher::Table::iterator MessageMatcher::send_for(Address receive) {
  if (receive.sender != kAnySource) return oldest_at(sends_, receive);
  auto oldest = sends_.end();
  // Visits the first send of each rank. Their addresses follow that of kAnySource.
  for (auto next = sends_.upper_bound(receive); next != sends_.end(); next = sends_.upper_bound(receive)) {
    receive.sender = next->first.sender;
    if (next->first != receive) break;
    oldest = older(sends_, oldest, next);
  }
  return oldest;
}

}  // namespace hvd::core
