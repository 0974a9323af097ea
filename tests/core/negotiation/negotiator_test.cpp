#include "core/negotiation/negotiator.h"

#include <gmock/gmock.h>

#include <map>
#include <numeric>

#include "core/negotiation/codec.h"
#include "tests/support/random.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;
using testing::ElementsAre;
using testing::HasSubstr;

/// What the announcement makes ready.
Batch announce(Negotiator& negotiator, const RankSet& ranks, const Request& request, uint64_t serial = 0) {
  Batch decided;
  negotiator.receive({key_of(request, serial), ranks}, decided);
  return decided;
}

Decision add_set(Negotiator& negotiator, const RankSet& members) {
  return announce(negotiator, negotiator.sets().everyone(), {.kind = Kind::kAddSet, .members = members})
      .at(0);
}

TEST(Negotiator, OrdersRequestsByWhenTheLastRankAnnounces) {
  Negotiator negotiator(2);
  EXPECT_TRUE(announce(negotiator, {0}, allreduce("a")).empty());
  EXPECT_TRUE(announce(negotiator, {0}, allreduce("b")).empty());
  EXPECT_THAT(names(announce(negotiator, {1}, allreduce("b"))), ElementsAre("b"));
  EXPECT_THAT(names(announce(negotiator, {1}, allreduce("a"))), ElementsAre("a"));
  EXPECT_TRUE(announce(negotiator, {1}, allreduce("a")).empty());
}

TEST(Negotiator, MatchesUnnamedCollectivesByTheirNumberWhateverTheirKind) {
  Negotiator negotiator(2);
  announce(negotiator, {0}, allreduce(""), 0);
  EXPECT_TRUE(announce(negotiator, {1}, allreduce(""), 1).empty());
  EXPECT_TRUE(announce(negotiator, {1}, {.kind = Kind::kBarrier}, 0).empty());
  EXPECT_THAT(announce(negotiator, {1}, {.kind = Kind::kBroadcast}, 0).at(0).objection,
              HasSubstr("the kind of operation"));
}

TEST(Negotiator, TellsOnlyTheFirstRankWhoseDepartureContradictsAnEarlierOne) {
  Negotiator negotiator(4);
  const auto leave = [&](int rank, std::vector<Term> terms) {
    return announce(negotiator, {rank}, {.kind = Kind::kLeave, .terms = std::move(terms)})
        .at(0)
        .key.request->terms;
  };
  EXPECT_TRUE(leave(1, {{"step 8", "a"}}).empty());
  EXPECT_TRUE(leave(0, {{"step 8", "a"}, {"step 9", "b"}}).empty());
  EXPECT_THAT(leave(3, {{"step 8", "b"}, {"step 9", "b"}}), ElementsAre(Term{"step 8", "1"}));
  EXPECT_TRUE(leave(2, {{"step 8", "c"}}).empty());
}

TEST(Negotiator, AMismatchIsDecidedAndTheNameWorksAgain) {
  Negotiator negotiator(3);
  announce(negotiator, {0}, allreduce("a", kGlobalSet, {4}));
  EXPECT_TRUE(announce(negotiator, {1}, allreduce("a", kGlobalSet, {5})).empty());
  EXPECT_THAT(announce(negotiator, {2}, allreduce("a")).at(0).objection, HasSubstr("ranks 0, 2: [4]"));
  EXPECT_EQ(announce(negotiator, {0, 1, 2}, allreduce("a")).at(0).objection, "");
}

TEST(Negotiator, DifferentStridesAreNoErrorButChangeTheLayout) {
  Negotiator negotiator(2);
  Request transposed = allreduce("a", kGlobalSet, {2, 3});
  announce(negotiator, {0}, transposed);
  transposed.tensors[0].strides = {1, 2};
  const Decision decision = announce(negotiator, {1}, transposed).at(0);
  EXPECT_EQ(decision.objection, "");
  EXPECT_FALSE(decision.same_layout);
  EXPECT_TRUE(announce(negotiator, {0, 1}, transposed).at(0).same_layout);
}

TEST(Negotiator, RandomOrdersOnOverlappingSetsAreDecidedByTheLastRankAndCopiesAgree) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int size = 2 + random.below(40);
    Negotiator negotiator(size);
    Negotiator copy(size);  // Hears everything through the codec.
    for (int tries = 0; tries < 4; ++tries) {
      RankSet members;
      for (int picks = 1 + random.below(size); picks > 0; --picks) members.add(random.below(size));
      add_set(negotiator, members);
      add_set(copy, members);
    }
    std::vector<Announcement> announcements;
    std::map<std::string, int> missing;
    for (const auto& [set, known] : negotiator.sets().all()) {
      const RankSet& members = known.members;
      for (int tensor = 0; tensor < 5; ++tensor) {
        const Key key = key_of(allreduce(cat("t", tensor), set));
        missing[key.label()] = members.size();
        for (const int rank : members.to_vector()) announcements.push_back({key, {rank}});
      }
    }
    random.shuffle(announcements);
    Encoder encoder(random.below(30));
    Decoder decoder;
    for (const Announcement& announcement : announcements) {
      Batch decided;
      negotiator.receive(announcement, decided);
      copy.receive(decoder.decode_announcements(encoder.encode({&announcement, 1})).at(0), decided);
      const std::string label = announcement.key.label();
      ASSERT_EQ(decided.size(), --missing[label] == 0 ? 2U : 0U);
      for (const Decision& decision : decided) ASSERT_EQ(decision.key.label() + decision.objection, label);
    }
  }
}

TEST(Negotiator, NamesTheOddOneAmong4096Ranks) {
  Negotiator negotiator(4096);
  std::vector<int> ranks(4096);
  std::iota(ranks.begin(), ranks.end(), 0);
  Random(1).shuffle(ranks);
  Batch decided;
  for (const int rank : ranks) {
    ASSERT_TRUE(decided.empty());
    decided = announce(negotiator, {rank}, allreduce("w", kGlobalSet, {rank == 3000 ? 7 : 8}));
  }
  EXPECT_THAT(decided.at(0).objection,
              HasSubstr("  ranks 0-2999, 3001-4095: [8]\n  rank 3000:               [7]\n"));
}

TEST(Negotiator, JoinReleasesWaitingRequestsInTheirOrderAndEndsWithTheLastRank) {
  Negotiator negotiator(3);
  for (const char* name : {"c", "a", "d", "b"}) announce(negotiator, {1}, allreduce(name));
  EXPECT_TRUE(announce(negotiator, {0}, {.kind = Kind::kJoin}).empty());
  const Batch released = announce(negotiator, {2}, {.kind = Kind::kJoin});
  EXPECT_THAT(names(released), ElementsAre("c", "a", "d", "b"));
  EXPECT_EQ(released.at(0).absent.to_string(), "ranks 0, 2");
  EXPECT_EQ(announce(negotiator, {1}, {.kind = Kind::kJoin}).at(0).value, 1);
  EXPECT_TRUE(announce(negotiator, {1}, allreduce("after")).empty());
}

TEST(Negotiator, ARankThatAnnouncedBeforeItJoinedIsNotAbsent) {
  Negotiator negotiator(2);
  announce(negotiator, {0}, allreduce("a"));
  EXPECT_TRUE(announce(negotiator, {0}, {.kind = Kind::kJoin}).empty());
  EXPECT_TRUE(announce(negotiator, {1}, allreduce("a")).at(0).absent.empty());
}

TEST(Negotiator, RefusesWhatAJoinedRankCannotServe) {
  Negotiator negotiator(2);
  announce(negotiator, {1}, {.kind = Kind::kJoin});
  const Decision decision = announce(negotiator, {0}, {.kind = Kind::kBroadcast}).at(0);
  EXPECT_EQ(decision.code, ErrorCode::kUnsupported);
  EXPECT_THAT(decision.objection, HasSubstr("rank 1 called join()"));
}

TEST(Negotiator, ADepartureEndsOnlyTheSetsOfThatRank) {
  Negotiator negotiator(3);
  add_set(negotiator, {0, 1});
  announce(negotiator, {0}, allreduce("pair", 1));
  announce(negotiator, {0, 2}, allreduce("all"));
  EXPECT_EQ(announce(negotiator, {2}, {.kind = Kind::kLeave}).at(0).value, 2);
  EXPECT_TRUE(announce(negotiator, {1}, allreduce("all")).empty());
  EXPECT_THAT(names(announce(negotiator, {1}, allreduce("pair", 1))), ElementsAre("pair"));
}

TEST(Negotiator, ADepartureEndsAJoin) {
  Negotiator negotiator(3);
  add_set(negotiator, {0, 1});
  announce(negotiator, {0}, {.kind = Kind::kJoin});
  announce(negotiator, {2}, {.kind = Kind::kLeave});
  EXPECT_TRUE(announce(negotiator, {1}, allreduce("pair", 1)).empty());
}

TEST(Negotiator, RefusesADuplicateSetAndNeverReusesAnId) {
  Negotiator negotiator(3);
  EXPECT_EQ(add_set(negotiator, {0, 1}).value, 1);
  EXPECT_THAT(add_set(negotiator, {0, 1}).objection, HasSubstr("process set 1 already holds ranks 0-1"));
  announce(negotiator, {0}, allreduce("a", 1));
  announce(negotiator, {0, 1, 2}, {.kind = Kind::kRemoveSet, .target = 1});
  EXPECT_TRUE(announce(negotiator, {1}, allreduce("a", 1)).empty());
  EXPECT_EQ(add_set(negotiator, {0, 1}).value, 2);
}

/// A rank that stays blocked makes its claim twice.
Batch block(Negotiator& negotiator, int rank, const Request& request, const std::string& line = "",
            int times = 2) {
  Batch decided;
  for (int i = 0; i < times; ++i)
    negotiator.receive(blocked_announcement(rank, key_of(request), line), decided);
  return decided;
}

Batch announce_and_block(Negotiator& negotiator, int rank, const Request& request,
                         const std::string& line = "", int times = 2) {
  EXPECT_TRUE(announce(negotiator, {rank}, request).empty());
  return block(negotiator, rank, request, line, times);
}

TEST(Deadlock, ListsWhoWaitsForWhatAndWhere) {
  Negotiator negotiator(3);
  EXPECT_TRUE(announce_and_block(negotiator, 0, allreduce("a"), "train.py:7").empty());
  EXPECT_TRUE(announce_and_block(negotiator, 1, allreduce("a"), "train.py:7").empty());
  const Decision verdict = announce_and_block(negotiator, 2, {.kind = Kind::kBarrier}, "train.py:9").at(0);
  EXPECT_EQ(verdict.code, ErrorCode::kDeadlock);
  EXPECT_THAT(verdict.objection, HasSubstr("  ranks 0-1 wait in allreduce 'a' at train.py:7, for rank 2\n"
                                           "  rank 2 waits in barrier at train.py:9, for ranks 0-1\n"));
  EXPECT_TRUE(announce(negotiator, {2}, allreduce("a")).empty());
}

TEST(Deadlock, IsFoundAmongSomeRanksWhileAnotherIsBusy) {
  Negotiator negotiator(3);
  announce_and_block(negotiator, 0, allreduce("a"));
  EXPECT_THAT(announce_and_block(negotiator, 1, allreduce("b")).at(0).objection,
              HasSubstr("rank 0 waits in allreduce 'a', for rank 1\n"));
}

TEST(Deadlock, OfGraphsNeedsAllRanksBlocked) {
  Negotiator negotiator(3);
  Batch decided;
  for (const int rank : {0, 1, 2}) {
    EXPECT_TRUE(decided.empty());
    const Request request = allreduce(cat("node ", rank));
    announce(negotiator, {rank}, request);
    for (int i = 0; i < 2; ++i)
      negotiator.receive(blocked_announcement(rank, key_of(request), "", /*waits_for_any=*/true), decided);
  }
  EXPECT_EQ(decided.at(0).code, ErrorCode::kDeadlock);
}

TEST(Deadlock, TheListHasTheRanksThatBlockedALittleLater) {
  Negotiator negotiator(3);
  EXPECT_TRUE(announce_and_block(negotiator, 0, allreduce("a"), "", 1).empty());
  EXPECT_TRUE(announce_and_block(negotiator, 1, allreduce("b"), "", 1).empty());
  EXPECT_THAT(announce_and_block(negotiator, 2, allreduce("c"), "", 1).at(0).objection,
              HasSubstr("rank 2 waits in allreduce 'c', for ranks 0-1\n"));
}

TEST(Deadlock, AChainThatEndsInABusyRankIsNone) {
  Negotiator negotiator(3);
  const auto pair = static_cast<int>(add_set(negotiator, {0, 1}).value);
  const auto other_pair = static_cast<int>(add_set(negotiator, {1, 2}).value);
  EXPECT_TRUE(announce_and_block(negotiator, 0, allreduce("a", pair)).empty());
  EXPECT_TRUE(announce_and_block(negotiator, 1, allreduce("b", other_pair)).empty());
}

TEST(Deadlock, NobodyWaitsForARankInJoin) {
  Negotiator negotiator(3);
  EXPECT_TRUE(announce_and_block(negotiator, 0, {.kind = Kind::kJoin}).empty());
  EXPECT_TRUE(announce_and_block(negotiator, 1, allreduce("a")).empty());
  EXPECT_THAT(
      announce_and_block(negotiator, 2, allreduce("b")).at(0).objection,
      HasSubstr("rank 0 waits in join, for ranks 1-2\n  rank 1 waits in allreduce 'a', for rank 2\n"));
}

TEST(Deadlock, ABlockedStateEndsWithItsDecisionOrItsWithdrawal) {
  Negotiator negotiator(2);
  announce_and_block(negotiator, 0, allreduce("a"));
  EXPECT_EQ(announce(negotiator, {1}, allreduce("a")).size(), 1);
  EXPECT_TRUE(announce_and_block(negotiator, 1, allreduce("b")).empty());
  Batch decided;
  negotiator.receive(unblocked_announcement(1), decided);
  EXPECT_TRUE(announce_and_block(negotiator, 0, allreduce("c")).empty());
}

TEST(Deadlock, AnAnnouncementThatCrossedItsDecisionCountsForNothing) {
  Negotiator negotiator(3);
  announce(negotiator, {0, 1, 2}, allreduce("a"));
  announce(negotiator, {1}, allreduce("a"));
  EXPECT_TRUE(announce_and_block(negotiator, 2, allreduce("b")).empty());
  EXPECT_TRUE(block(negotiator, 0, allreduce("a")).empty());
}

}  // namespace
}  // namespace hvd::test
