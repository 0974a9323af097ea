#pragma once

#include <algorithm>
#include <vector>

#include "ops/mpi/blocks.h"
#include "ops/rank_set.h"

namespace hvd::ops {

/// The members of a set, listed host after host. A member's index in that list is its place.
class HostOrder {
 public:
  /// `hosts` are the members on each host, `own_rank` among them.
  HostOrder(const std::vector<RankSet>& hosts, int own_rank)
      : places_(hosts.size(), [&](size_t host) { return static_cast<size_t>(hosts[host].size()); }),
        count_(hosts.size()),
        fewest_(std::ranges::min(hosts, {}, &RankSet::size).size()),
        most_(std::ranges::max(hosts, {}, &RankSet::size).size()) {
    for (const RankSet& host : hosts) host.for_each([&](int rank) { ranks_.push_back(rank); });
    const std::vector<int> sorted = sorted_ranks();
    for (const int rank : ranks_) members_.push_back(std::ranges::lower_bound(sorted, rank) - sorted.begin());
    own_place_ = std::ranges::find(ranks_, own_rank) - ranks_.begin();
    own_host_ = host_at(own_place_);
  }

  size_t count() const { return count_; }
  /// The fewest and the most members that a host has.
  size_t fewest() const { return fewest_; }
  size_t most() const { return most_; }
  Extent places_of(size_t host) const { return places_[host]; }

  size_t own_host() const { return own_host_; }
  size_t own_place() const { return own_place_; }
  /// This member's position on its host, and how many members that has.
  size_t local_position() const { return own_place_ - places_of(own_host_).offset; }
  size_t local_size() const { return places_of(own_host_).size; }

  /// `member` is a position in the set, as in `Backend`.
  size_t place_of(size_t member) const { return std::ranges::find(members_, member) - members_.begin(); }
  size_t host_at(size_t place) const {
    size_t host = 0;
    while (places_of(host).end() <= place) ++host;
    return host;
  }

  const std::vector<int>& ranks() const { return ranks_; }
  std::vector<int> sorted_ranks() const {
    std::vector<int> sorted = ranks_;
    std::ranges::sort(sorted);
    return sorted;
  }
  /// The rank at that position on each host.
  std::vector<int> rail(size_t position) const {
    std::vector<int> ranks(count_);
    for (size_t host = 0; host < count_; ++host) ranks[host] = ranks_[places_of(host).offset + position];
    return ranks;
  }

  /// Puts the parts of a `Backend`'s call into this order.
  template <class Span>
  std::vector<Span> arrange(std::span<const Span> parts) const {
    std::vector<Span> arranged(parts.size());
    for (size_t place = 0; place < parts.size(); ++place) arranged[place] = parts[members_[place]];
    return arranged;
  }

  /// Where a host's parts are, in a block that has one for each place.
  Extent extent_of(size_t host, const mpi::Layout& layout) const {
    return layout.range(places_of(host).offset, places_of(host).end());
  }

 private:
  mpi::Layout places_;
  size_t count_;
  size_t fewest_;
  size_t most_;
  std::vector<int> ranks_;
  std::vector<size_t> members_;
  size_t own_place_ = 0;
  size_t own_host_ = 0;
};

}  // namespace hvd::ops
