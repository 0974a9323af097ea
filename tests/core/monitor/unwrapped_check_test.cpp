#include "core/monitor/unwrapped_check.h"

#include <gmock/gmock.h>

namespace hvd::test {
namespace {

using namespace core;
using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;

/// Three ranks whose notes arrive at once.
class UnwrappedChecks : public testing::Test {
 protected:
  UnwrappedChecks() {
    for (int rank = 0; rank < 3; ++rank) {
      ranks.emplace_back(rank, 3,
                         [this](int to, std::string text) { ranks[to].hear({.text = std::move(text)}); });
    }
  }

  std::deque<UnwrappedCheck> ranks;
};

TEST_F(UnwrappedChecks, ADifferenceIsToldOnceWhicheverRankComesFirst) {
  EXPECT_THAT(ranks[0].compare({"step 1", "bias", 7}, 0s), IsEmpty());
  EXPECT_THAT(ranks[1].compare({"step 1", "bias", 8}, 1h),
              AllOf(HasSubstr("rank 0 and rank 1"), HasSubstr("'bias' is not a DistributedOptimizer")));
  EXPECT_THAT(ranks[1].take_warning(), IsEmpty());

  ranks[2].share({"step 1", "bias", 8});
  EXPECT_THAT(ranks[2].take_warning(), IsEmpty());
  EXPECT_THAT(ranks[0].take_warning(), HasSubstr("rank 2 and rank 0"));
}

TEST_F(UnwrappedChecks, OnlyEqualKeysAreCompared) {
  ranks[0].share({"step 1", "bias", 7});
  ranks[0].share({"step 2", "bias", 8});
  EXPECT_THAT(ranks[1].compare({"step 2", "bias", 8}, 1h), IsEmpty());
  EXPECT_THAT(ranks[1].compare({"step 4", "bias", 9}, 0s), IsEmpty());
}

TEST_F(UnwrappedChecks, ARankThatTrainsAloneWaitsOnlyOnce) {
  EXPECT_THAT(ranks[0].compare({"step 1", "bias", 7}, 1ms), IsEmpty());
  EXPECT_THAT(ranks[0].compare({"step 2", "bias", 8}, 1h), IsEmpty());
}

TEST(UnwrappedCheck, ItsWaitStaysWellBelowTheStallLimits) {
  Options options;
  EXPECT_EQ(UnwrappedCheck::patience(options), 2s);
  options.stall_warning = 0s;
  options.stall_shutdown = 1s;
  EXPECT_EQ(UnwrappedCheck::patience(options), 250ms);
}

}  // namespace
}  // namespace hvd::test
