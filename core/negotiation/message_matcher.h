#pragma once

#include <map>
#include <optional>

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
  std::optional<Match> add(Announcement announcement);
  /// Null if it has been matched.
  const Announcement* find(const Key& key) const;

  template <class Predicate>
  void drop_if(const Predicate& is_dropped) {
    for (Table* table : {&sends_, &receives_}) {
      std::erase_if(*table, [&](const auto& entry) { return is_dropped(entry.second.announcement); });
    }
  }

 private:
  struct Address {
    int set = 0;
    int receiver = 0;
    int tag = 0;
    int sender = 0;  // Or kAnySource.

    auto operator<=>(const Address&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm.
  };
  struct Waiting {
    uint64_t arrival = 0;
    Announcement announcement;
  };
  /// Entries with one address stay in the order of their arrival.
  using Table = std::multimap<Address, Waiting>;

  static Table::iterator oldest_at(Table& table, const Address& address);
  static Table::iterator older(Table& table, Table::iterator first, Table::iterator second);
  Table::iterator receive_for(Address send);
  Table::iterator send_for(Address receive);

  Table sends_;
  Table receives_;
  uint64_t arrivals_ = 0;
};

}  // namespace hvd::core
