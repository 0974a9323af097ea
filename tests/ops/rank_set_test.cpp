#include "ops/rank_set.h"

#include <gtest/gtest.h>

#include <set>

#include "tests/support/random.h"

namespace hvd::test {
namespace {

using ops::RankSet;

void expect_same_ranks(const RankSet& set, const std::set<int>& model) {
  const std::vector<int> ranks(model.begin(), model.end());
  EXPECT_EQ(set.to_vector(), ranks);
  EXPECT_EQ(set.size(), std::ssize(ranks));
  EXPECT_TRUE(set == RankSet(ranks));
  for (size_t i = 1; i < set.runs().size(); ++i) EXPECT_LT(set.runs()[i - 1].end, set.runs()[i].first);
  for (int rank = -1; rank < 50; ++rank) {
    const auto found = std::ranges::find(ranks, rank);
    EXPECT_EQ(set.position_of(rank), found == ranks.end() ? -1 : found - ranks.begin());
  }
}

TEST(RankSet, BehavesLikeASetOfNumbers) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto grow = [&](RankSet& set, std::set<int>& model) {
      for (int runs = random.below(10); runs > 0; --runs) {
        const int first = random.below(40);
        const int end = first + random.below(8);
        set.add(RankSet::Run{first, end});
        for (int rank = first; rank < end; ++rank) model.insert(rank);
      }
      expect_same_ranks(set, model);
    };
    RankSet a;
    RankSet b;
    std::set<int> in_a;
    std::set<int> in_b;
    grow(a, in_a);
    grow(b, in_b);
    std::set<int> only_a;
    std::set<int> both;
    for (const int rank : in_a) (in_b.contains(rank) ? both : only_a).insert(rank);
    expect_same_ranks(a.without(b), only_a);
    expect_same_ranks(a.within(b), both);
    a.add(b);
    in_a.merge(in_b);
    expect_same_ranks(a, in_a);
  }
}

TEST(RankSet, PrintsItsRuns) {
  EXPECT_EQ(RankSet().to_string(), "no rank");
  EXPECT_EQ(RankSet{3}.to_string(), "rank 3");
  EXPECT_EQ(RankSet({9, 0, 2, 1, 5, 4}).to_string(), "ranks 0-2, 4-5, 9");
}

}  // namespace
}  // namespace hvd::test
