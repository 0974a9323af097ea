#pragma once

#include <span>
#include <vector>

#include "core/types.h"

namespace hvd::core {

/// One rank's place in the tree that carries announcements up to rank 0 and decisions back down.
struct TreePosition {
  struct Child {
    int rank = 0;
    /// The child and all below it.
    RankSet branch;
  };

  /// The parent, if there is one, and the children.
  std::vector<int> neighbours() const;
  /// The neighbour on the way to another rank.
  int towards(int other) const;

  int rank = 0;
  int parent = -1;
  std::vector<Child> children;
};

/// The most children that a rank has on its own host, and that a host's leader has on other hosts.
inline constexpr size_t kTreeFanOut = 8;

/// `hosts` lists the ranks of each host, and starts with rank 0's. A host's ranks hang below its first rank,
/// the leader, so only one message leaves the host for each request. The leaders form a tree of the same
/// kind.
TreePosition position_in_tree(std::span<const RankSet> hosts, int rank);

}  // namespace hvd::core
