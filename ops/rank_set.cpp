#include "ops/rank_set.h"

#include <algorithm>

#include "ops/base/text.h"

namespace hvd::ops {

RankSet::RankSet(std::span<const int> ranks) {
  for (const int rank : ranks) add(rank);
}

RankSet RankSet::range(int first, int end) {
  RankSet set;
  set.add(Run{first, end});
  return set;
}

void RankSet::add(Run run) {
  if (run.first >= run.end) return;
  const auto from = std::ranges::lower_bound(runs_, run.first, {}, &Run::end);
  const auto to = std::ranges::upper_bound(runs_, run.end, {}, &Run::first);
  if (from == to) {
    runs_.insert(from, run);
    return;
  }
  *from = {std::min(run.first, from->first), std::max(run.end, std::prev(to)->end)};
  runs_.erase(std::next(from), to);
}

void RankSet::add(const RankSet& other) {
  for (const Run run : other.runs_) add(run);
}

RankSet RankSet::without(const RankSet& other) const {
  RankSet rest;
  for (Run run : runs_) {
    auto hole = std::ranges::upper_bound(other.runs_, run.first, {}, &Run::end);
    for (; hole != other.runs_.end() && hole->first < run.end; ++hole) {
      rest.add(Run{run.first, hole->first});
      run.first = hole->end;
    }
    rest.add(run);
  }
  return rest;
}

int RankSet::size() const {
  int count = 0;
  for (const Run run : runs_) count += run.end - run.first;
  return count;
}

int RankSet::position_of(int rank) const {
  int below = 0;
  for (const Run run : runs_) {
    if (rank < run.end) return rank >= run.first ? below + rank - run.first : -1;
    below += run.end - run.first;
  }
  return -1;
}

std::vector<int> RankSet::to_vector() const {
  std::vector<int> ranks;
  for_each([&](int rank) { ranks.push_back(rank); });
  return ranks;
}

std::string RankSet::to_string() const {
  if (empty()) return "no rank";
  std::string text;
  for (const Run run : runs_) {
    text += cat(text.empty() ? "" : ", ", run.first);
    if (run.end - run.first > 1) text += cat("-", run.end - 1);
  }
  return cat(size() == 1 ? "rank " : "ranks ", text);
}

}  // namespace hvd::ops
