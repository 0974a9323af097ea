#include "core/negotiation/combining_node.h"

#include <gmock/gmock.h>

#include "tests/support/random.h"
#include "tests/support/requests.h"

namespace hvd::core {
namespace {

using test::allreduce;
using test::key_of;
using testing::ElementsAre;
using testing::HasSubstr;

/// The real nodes of a host, with a ring and pipes that each rank reads when the test says so.
class SimulatedHost {
 public:
  explicit SimulatedHost(int size) : cursors_(size), mail_(size), decided_(size) {
    for (int rank = 0; rank < size; ++rank) nodes_.emplace_back(rank, size, 1024);
  }

  int size() const { return static_cast<int>(nodes_.size()); }
  size_t ring_length() const { return ring_.size(); }

  void announce(int rank, const Request& request) { announce({key_of(request), {rank}, rank}); }
  void announce(const Announcement& announcement) {
    nodes_[announcement.last].announce(announcement);
    post(announcement.last);
  }
  void announce_on(const RankSet& ranks, const Request& request) {
    ranks.for_each([&](int rank) { announce(rank, request); });
  }

  /// The rank takes one message, from a child if it `prefers_mail`. Returns false if it has none.
  bool step(int rank, bool prefers_mail = true) {
    if (!mail_[rank].empty() && prefers_mail) {
      while (read_ring(rank)) continue;
      nodes_[rank].deliver(mail_[rank].front().peer, mail_[rank].front().text);
      mail_[rank].pop_front();
    } else if (!read_ring(rank)) {
      return false;
    }
    post(rank);
    return true;
  }

  void settle(const RankSet& stopped = {}) {
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (int rank = 0; rank < size(); ++rank) has_moved |= !stopped.contains(rank) && step(rank);
    }
  }

  Batch take_decisions(int rank) { return std::exchange(decided_[rank], {}); }

  void add_set(const RankSet& members) {
    announce_on(RankSet::range(0, size()), {.kind = Kind::kAddSet, .members = members});
    settle();
    for (Batch& batch : decided_) batch.clear();
  }

 private:
  bool read_ring(int rank) {
    if (cursors_[rank] == ring_.size()) return false;
    const TreeNode::Message& message = ring_[cursors_[rank]++];
    const Batch batch = nodes_[rank].read(message.peer, message.text).batch;
    decided_[rank].insert(decided_[rank].end(), batch.begin(), batch.end());
    return true;
  }

  void post(int rank) {
    for (TreeNode::Message& message : nodes_[rank].take_messages()) {
      (message.peer == CombiningNode::kRing ? ring_ : mail_[message.peer]).push_back({rank, message.text});
    }
  }

  std::deque<CombiningNode> nodes_;
  std::deque<TreeNode::Message> ring_;  // Here and in the mail, `peer` is the sender.
  std::vector<size_t> cursors_;
  std::vector<std::deque<TreeNode::Message>> mail_;
  std::vector<Batch> decided_;
};

TEST(CombiningNode, AMismatchDeepInABranchNamesItsRank) {
  SimulatedHost host(30);
  for (int rank = 0; rank < 30; ++rank) host.announce(rank, allreduce("x", 0, {rank == 19 ? 5 : 4}));
  host.settle();
  EXPECT_EQ(host.ring_length(), 1U);
  EXPECT_THAT(host.take_decisions(7).at(0).objection, HasSubstr("ranks 0-18, 20-29: [4]\n  rank 19:"));
}

TEST(CombiningNode, TheDecisionNamesTheRankThatSubmittedLast) {
  SimulatedHost host(30);
  host.announce_on(RankSet::range(0, 30).without({19}), allreduce("x"));
  host.settle();
  host.announce(19, allreduce("x"));
  host.settle();
  EXPECT_EQ(host.take_decisions(5).at(0).last_rank(), 19);
}

TEST(CombiningNode, ASetKeepsItsTreeWhenOtherRanksStopOrLeave) {
  SimulatedHost host(20);
  const RankSet members = RankSet::range(2, 20);
  host.add_set(members);
  host.announce_on(members.without({9}), allreduce("a", 1));
  host.announce(0, {.kind = Kind::kLeave});
  host.announce(9, allreduce("a", 1));
  host.settle({0, 1});
  const size_t before = host.ring_length();
  host.announce_on(members, allreduce("b", 1));
  host.settle({0, 1});
  EXPECT_EQ(host.ring_length(), before + 1);
  EXPECT_THAT(test::names(host.take_decisions(19)), ElementsAre("", "a", "b"));
}

TEST(CombiningNode, TheTreeGoesOnWithoutRanksThatHaveJoined) {
  SimulatedHost host(20);
  const RankSet joined{0, 1, 12};
  host.announce_on(joined, {.kind = Kind::kJoin});
  host.settle();
  const size_t before = host.ring_length();
  host.announce_on(RankSet::range(0, 20).without(joined), allreduce("x"));
  host.settle();
  EXPECT_EQ(host.ring_length(), before + 1);
  EXPECT_EQ(host.take_decisions(12).at(0).absent, joined);
}

TEST(CombiningNode, ATimeoutNamesAStoppedInnerNodeAndNoneOfItsBranch) {
  SimulatedHost host(30);
  host.announce_on(RankSet::range(0, 30).without({1}), allreduce("x"));
  host.announce(timeout_warning(7));
  host.settle({1});
  host.announce(timeout_announcement(7, key_of(allreduce("x")), std::chrono::seconds(1)));
  host.settle({1});
  EXPECT_THAT(host.take_decisions(2).at(0).objection, HasSubstr("waiting for rank 1."));
}

TEST(CombiningNode, RequestsThatAreHeldBackCauseNoFalseDeadlockAndHideNoTrueOne) {
  SimulatedHost host(20);
  const auto block = [&](int rank, const char* name) {
    host.announce(rank, allreduce(name));
    for (int claims = 0; claims < 2; ++claims) {
      host.announce(blocked_announcement(rank, key_of(allreduce(name)), ""));
    }
    host.settle();
  };
  host.announce(6, allreduce("b"));
  host.announce(18, allreduce("a"));
  block(6, "a");
  block(18, "b");
  EXPECT_TRUE(host.take_decisions(0).empty());
  block(11, "c");
  EXPECT_THAT(host.take_decisions(0).at(0).objection,
              HasSubstr("rank 11 waits in allreduce 'c', for ranks 6, 18"));
}

TEST(CombiningNode, ABarrierFollowsWhatItsRanksHaveAnnouncedOnOtherSets) {
  SimulatedHost host(12);
  host.add_set({3, 4, 5});
  for (int rank = 11; rank >= 0; --rank) {
    if (rank >= 3 && rank <= 5) host.announce(rank, allreduce("a", 1));
    host.announce(rank, {.kind = Kind::kBarrier});
  }
  host.settle({4});
  host.settle();
  EXPECT_THAT(test::names(host.take_decisions(4)), ElementsAre("a", ""));
}

TEST(CombiningNode, EachRequestIsDecidedOnceAndInItsSetsOrderHoweverRecallsCrossTheTrees) {
  constexpr int kSize = 12;
  constexpr int kRequests = 18;
  const std::vector<RankSet> sets{RankSet::range(0, kSize), {3, 4, 5, 11}, RankSet::range(1, kSize)};
  for (int seed = 0; seed < 20; ++seed) {
    test::Random random(seed);
    SimulatedHost host(kSize);
    for (const int set : {1, 2}) host.add_set(sets[set]);
    // Rank 5 makes all calls. Another may run out of data, and call join() early.
    std::vector<std::deque<Request>> to_do(kSize);
    std::vector<RankSet> absent(kRequests);
    for (int rank = 0; rank < kSize; ++rank) {
      const int end = rank != 5 && random.below(6) == 0 ? random.below(kRequests) : kRequests;
      for (int i = 0; i < kRequests; ++i) {
        if (!sets[i % 3].contains(rank)) continue;
        i < end ? to_do[rank].push_back(allreduce(cat(i), i % 3)) : absent[i].add(rank);
      }
      to_do[rank].push_back({.kind = Kind::kJoin});
    }
    while (!std::ranges::all_of(to_do, &std::deque<Request>::empty)) {
      const int rank = random.below(kSize);
      if (random.below(60) == 0) host.announce(timeout_warning(rank));
      if (!to_do[rank].empty()) {
        host.announce(rank, to_do[rank].front());
        to_do[rank].pop_front();
      }
      for (int i = 0; i < seed; ++i) host.step(random.below(kSize), random.below(2) == 0);
    }
    host.settle();

    const Batch order = host.take_decisions(0);
    ASSERT_EQ(order.size(), kRequests + 1U) << seed;
    std::array next{0, 1, 2};
    for (const Decision& decision : std::span(order).first(kRequests)) {
      const int expected =
          std::exchange(next[decision.key.request->set], next[decision.key.request->set] + 3);
      ASSERT_EQ(decision.key.request->name, cat(expected)) << seed;
      EXPECT_EQ(decision.absent, absent[expected]) << seed;
    }
    for (int rank = 1; rank < kSize; ++rank) {
      EXPECT_EQ(test::names(host.take_decisions(rank)), test::names(order)) << seed;
    }
  }
}

}  // namespace
}  // namespace hvd::core
