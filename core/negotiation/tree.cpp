#include "core/negotiation/tree.h"

#include <algorithm>

namespace hvd::core {
namespace {

/// Adds the parent and the children of `nodes[self]`. The first node is the root. The rest are cut into
/// consecutive runs, and each run is again such a tree. A branch's ranks are then consecutive, so a message
/// names them in a few bytes.
void link(std::span<const RankSet> nodes, size_t self, TreePosition& position) {
  while (true) {
    const std::span<const RankSet> rest = nodes.subspan(1);
    const size_t length = (rest.size() + kTreeFanOut - 1) / kTreeFanOut;
    const auto run_from = [&](size_t start) {
      return rest.subspan(start, std::min(length, rest.size() - start));
    };
    if (self > 0) {
      position.parent = nodes[0].first();
      nodes = run_from((self - 1) / length * length);
      self = (self - 1) % length;
      continue;
    }
    for (size_t start = 0; start < rest.size(); start += length) {
      TreePosition::Child& child =
          position.children.emplace_back(TreePosition::Child{rest[start].first(), {}});
      for (const RankSet& node : run_from(start)) child.branch.add(node);
    }
    return;
  }
}

}  // namespace

std::vector<int> TreePosition::neighbours() const {
  std::vector<int> ranks(parent >= 0 ? 1 : 0, parent);
  for (const Child& child : children) ranks.push_back(child.rank);
  return ranks;
}

int TreePosition::towards(int other) const {
  const auto child = std::ranges::find_if(children, [&](const Child& c) { return c.branch.contains(other); });
  return child == children.end() ? parent : child->rank;
}

TreePosition position_in_tree(std::span<const RankSet> hosts, int rank) {
  const auto host = std::ranges::find_if(hosts, [&](const RankSet& ranks) { return ranks.contains(rank); });
  TreePosition position{.rank = rank};
  if (host->first() == rank) link(hosts, static_cast<size_t>(host - hosts.begin()), position);
  std::vector<RankSet> neighbours;
  host->for_each([&](int neighbour) { neighbours.push_back({neighbour}); });
  link(neighbours, static_cast<size_t>(host->position_of(rank)), position);
  return position;
}

}  // namespace hvd::core
