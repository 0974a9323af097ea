// Sends and receives, groups and time limits, as the negotiator sees them.

#include <gmock/gmock.h>

#include "core/negotiation/negotiator.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;
using testing::HasSubstr;

class ThreeRanks : public testing::Test {
 protected:
  Batch take(const Announcement& announcement) {
    Batch decided;
    negotiator_.receive(announcement, decided);
    return decided;
  }

  /// Numbers a send or a receive as a rank does: no two get the same serial.
  Batch submit(int rank, const Request& request) {
    last_keys_[rank] = key_of(request, is_point_to_point(request.kind) ? ++serial_ : 0);
    return take({last_keys_[rank], {rank}, rank});
  }

  Batch send(int from, int to, int tag = 0) { return submit(from, message(Kind::kSend, to, tag)); }
  Batch receive(int on, int from, int tag = 0) { return submit(on, message(Kind::kReceive, from, tag)); }

  Batch stay_blocked(int rank) {
    const Announcement blocked = blocked_announcement(rank, last_keys_[rank], "");
    const Batch first = take(blocked);
    return first.empty() ? take(blocked) : first;
  }

  Batch time_out(int rank) {
    return take(timeout_announcement(rank, last_keys_[rank], std::chrono::seconds(3)));
  }

  int make_group(const std::vector<int>& order) {
    Batch decided;
    for (const int rank : order) decided = submit(rank, new_group(order));
    EXPECT_EQ(decided.at(0).objection, "");
    return static_cast<int>(decided.at(0).value);
  }

 private:
  Negotiator negotiator_{3};
  std::array<Key, 3> last_keys_;
  uint64_t serial_ = 0;
};

TEST_F(ThreeRanks, AReceiveTakesTheOldestSendWithItsTagAndSource) {
  send(1, 0, /*tag=*/7);
  send(2, 0);
  send(1, 0);
  send(1, 0);
  EXPECT_TRUE(receive(2, 1).empty());
  const Batch match = receive(0, 1);
  ASSERT_EQ(match.size(), 2U);
  EXPECT_EQ(match[0].key.serial, 3U);
  EXPECT_EQ(match[1].key.request->kind, Kind::kReceive);
  EXPECT_EQ(receive(0, kAnySource).at(1).value, 2);
  EXPECT_EQ(receive(0, kAnySource).at(0).key.serial, 4U);
  EXPECT_TRUE(receive(0, kAnySource).empty());
  EXPECT_EQ(receive(0, 1, /*tag=*/7).at(0).key.serial, 1U);
}

TEST_F(ThreeRanks, ASendTakesTheOldestReceiveThatAcceptsIt) {
  receive(0, 2);
  receive(0, kAnySource);
  receive(0, 1);
  receive(0, kAnySource);
  for (const uint64_t serial : {2, 3, 4}) EXPECT_EQ(send(1, 0).at(1).key.serial, serial);
  EXPECT_TRUE(send(1, 0).empty());
}

TEST_F(ThreeRanks, BothEndsOfAMessageLearnThatItDoesNotFit) {
  Request longer = message(Kind::kReceive, 0);
  longer.tensors[0].shape = {5};
  submit(1, longer);
  const Batch match = send(0, 1);
  EXPECT_THAT(match.at(0).objection, HasSubstr("rank 0: [4]\n  rank 1: [5]"));
  EXPECT_EQ(match.at(1).objection, match[0].objection);
}

TEST_F(ThreeRanks, ADepartureEndsOnlyTheMessagesOfThatRank) {
  send(2, 0);
  send(1, 0);
  submit(2, {.kind = Kind::kLeave});
  EXPECT_EQ(receive(0, kAnySource).at(0).value, 1);
  send(2, 0);
  EXPECT_TRUE(receive(0, kAnySource).empty()) << "a thread has sent while its rank was leaving";
}

TEST_F(ThreeRanks, AReceiveFromAnyRankIsStuckOnlyOnceAllOthersAre) {
  receive(0, kAnySource);
  receive(1, 0);
  EXPECT_TRUE(stay_blocked(0).empty());
  EXPECT_TRUE(stay_blocked(1).empty());
  submit(2, {.kind = Kind::kJoin});
  EXPECT_THAT(stay_blocked(2).at(0).objection,
              HasSubstr("rank 0 waits in recv from any rank, for ranks 1-2\n"));
}

TEST_F(ThreeRanks, TwoBlockedSendsAreToldTheWayOut) {
  send(0, 1);
  send(1, 0);
  stay_blocked(0);
  EXPECT_THAT(stay_blocked(1).at(0).objection, HasSubstr("Let one side receive first"));
}

TEST_F(ThreeRanks, AGroupNeedsOnlyItsMembersAndMayRepeatOthers) {
  EXPECT_EQ(make_group({2, 0}), 1);
  EXPECT_EQ(make_group({0, 2}), 2);
  EXPECT_EQ(make_group({0, 1, 2}), 3);
  submit(0, new_group({0, 1}));
  EXPECT_THAT(submit(1, new_group({1, 0})).at(0).objection, HasSubstr("the order of the members"));
}

TEST_F(ThreeRanks, AGroupWaitsForAMemberInJoin) {
  const int group = make_group({0, 1});
  submit(1, {.kind = Kind::kJoin});
  EXPECT_TRUE(submit(0, allreduce("a", group)).empty());
  EXPECT_TRUE(submit(1, allreduce("a", group)).at(0).absent.empty());
}

TEST_F(ThreeRanks, ATimeoutNamesTheMissingRankAndEndsOnlyItsGroup) {
  const int group = make_group({0, 1, 2});
  const int other = make_group({0, 1});
  submit(0, allreduce("a", group));
  submit(2, allreduce("a", group));
  const Decision verdict = time_out(0).at(0);
  EXPECT_EQ(verdict.code, ErrorCode::kTimeout);
  EXPECT_THAT(verdict.objection, HasSubstr("Timed out after 3 s, waiting for rank 1."));
  EXPECT_TRUE(time_out(2).empty());
  EXPECT_TRUE(submit(1, allreduce("a", group)).empty());
  submit(0, allreduce("a", other));
  EXPECT_EQ(submit(1, allreduce("a", other)).size(), 1U);
  EXPECT_TRUE(time_out(0).empty()) << "it was decided while the announcement travelled";
}

TEST_F(ThreeRanks, AGroupThatTimedOutCanBeMadeAgain) {
  submit(0, new_group({0, 1}));
  EXPECT_EQ(time_out(0).at(0).absent, RankSet{1});
  EXPECT_EQ(make_group({0, 1}), 1);
}

TEST_F(ThreeRanks, UnevenPartsMustMatchOnBothEnds) {
  const auto alltoall = [](const Shape& counts) {
    return Request{.kind = Kind::kAlltoall,
                   .set = 1,
                   .tensors = {{.shape = {kAnyRows}, .counts = counts}},
                   .flat = true};
  };
  make_group({2, 0});
  submit(2, alltoall({1, 2, 1, 3}));
  EXPECT_EQ(submit(0, alltoall({3, 4, 2, 4})).at(0).objection, "");
  submit(2, alltoall({1, 2, 1, 2}));
  EXPECT_THAT(submit(0, alltoall({1, 2, 1, 2})).at(0).objection,
              HasSubstr("Rank 2 sends 2 to rank 0, which expects 1"));
}

}  // namespace
}  // namespace hvd::test
