#pragma once

#include <algorithm>
#include <cstddef>

/// The k-nomial tree over the nodes 0 to `count` - 1. Node 0 is its root, and a branch holds consecutive
/// nodes. A node has at most 7 children for each factor of 8 in `count`.
namespace hvd::ops::knomial {

inline constexpr size_t kRadix = 8;

/// For any node but the root.
constexpr size_t parent_of(size_t node) {
  size_t span = kRadix;
  while (node % span == 0) span *= kRadix;
  return node - node % span;
}

/// Calls `visit(child, end)` in ascending order. The child's branch ends before the node `end`.
template <class Visit>
void for_each_child(size_t node, size_t count, const Visit& visit) {
  for (size_t span = 1; span < count && node % (span * kRadix) == 0; span *= kRadix) {
    for (size_t child = node + span; child < std::min(node + span * kRadix, count); child += span) {
      visit(child, std::min(child + span, count));
    }
  }
}

}  // namespace hvd::ops::knomial
