#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <vector>

namespace hvd::ops {

/// A set of ranks, kept as runs, so that "all 4,096" is as small as one.
class RankSet {
 public:
  struct Run {
    int first = 0;
    int end = 0;
    bool operator==(const Run&) const = default;
  };

  RankSet() = default;
  RankSet(std::initializer_list<int> ranks) : RankSet(std::span(ranks.begin(), ranks.size())) {}
  explicit RankSet(std::span<const int> ranks);
  static RankSet range(int first, int end);

  void add(Run run);
  void add(int rank) { add(Run{rank, rank + 1}); }
  void add(const RankSet& other);

  RankSet without(const RankSet& other) const;
  RankSet within(const RankSet& other) const { return without(without(other)); }

  bool empty() const { return runs_.empty(); }
  int size() const;
  /// The lowest rank of a set that is not empty.
  int first() const { return runs_.front().first; }
  bool contains(int rank) const { return position_of(rank) >= 0; }
  /// How many members are below `rank`; -1 if it is no member.
  int position_of(int rank) const;
  const std::vector<Run>& runs() const { return runs_; }
  std::vector<int> to_vector() const;

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const Run run : runs_) {
      for (int rank = run.first; rank < run.end; ++rank) visit(rank);
    }
  }

  /// "rank 3" or "ranks 0-2, 4-7".
  std::string to_string() const;

  bool operator==(const RankSet&) const = default;

 private:
  std::vector<Run> runs_;  // Sorted, with gaps between them.
};

}  // namespace hvd::ops
