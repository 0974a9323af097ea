#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

#include "core/negotiation/tree_node.h"
#include "tests/support/requests.h"

namespace hvd::core {
namespace {

using test::allreduce;
using test::key_of;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<RankSet> equal_hosts(int hosts, int ranks_each) {
  std::vector<RankSet> sets;
  sets.reserve(hosts);
  for (int host = 0; host < hosts; ++host)
    sets.push_back(RankSet::range(host * ranks_each, (host + 1) * ranks_each));
  return sets;
}

/// The real nodes of a job, joined by links that keep their order and lose nothing.
class SimulatedTree {
 public:
  struct Cost {
    int steps = 0;
    int most_messages = 0;  // Sent and received by any one rank.
    size_t longest_message = 0;
    int messages_between_hosts = 0;
  };

  explicit SimulatedTree(const std::vector<RankSet>& hosts) {
    for (size_t host = 0; host < hosts.size(); ++host)
      hosts[host].for_each([&](int rank) { host_of_[rank] = host; });
    const int size = static_cast<int>(host_of_.size());
    for (int rank = 0; rank < size; ++rank) nodes_.emplace_back(position_in_tree(hosts, rank), size, 1024);
  }

  int size() const { return static_cast<int>(nodes_.size()); }

  void announce(int rank, const Request& request) { announce({key_of(request), {rank}, rank}); }

  void announce(const Announcement& announcement) {
    const int rank = announcement.last;
    nodes_[rank].announce({&announcement, 1});
    post(rank);
  }

  void announce_on_all(const Request& request) {
    for (int rank = 0; rank < size(); ++rank) announce(rank, request);
  }

  /// In one step, every message that is under way arrives.
  Cost settle() {
    Cost cost;
    std::vector<int> messages(nodes_.size());
    for (; !links_.empty(); ++cost.steps) {
      for (const auto& [ends, texts] : std::exchange(links_, {})) {
        for (const std::string& text : texts) {
          cost.most_messages =
              std::max({cost.most_messages, ++messages[ends.first], ++messages[ends.second]});
          cost.longest_message = std::max(cost.longest_message, text.size());
          cost.messages_between_hosts += host_of_[ends.first] != host_of_[ends.second] ? 1 : 0;
          deliver(ends, text);
        }
      }
    }
    return cost;
  }

  void deliver_one(std::mt19937& random) {
    if (links_.empty()) return;
    const auto link = std::next(links_.begin(), static_cast<long>(random() % links_.size()));
    const Ends ends = link->first;
    const std::string text = link->second.front();
    link->second.pop_front();
    if (link->second.empty()) links_.erase(link);
    deliver(ends, text);
  }

  Batch take_decisions(int rank) {
    Batch all;
    for (Batch batch; nodes_[rank].receive(batch);) all.insert(all.end(), batch.begin(), batch.end());
    return all;
  }

  void drop_decisions() {
    for (int rank = 0; rank < size(); ++rank) take_decisions(rank);
  }

 private:
  using Ends = std::pair<int, int>;

  void deliver(Ends ends, const std::string& text) {
    nodes_[ends.second].deliver(ends.first, text);
    post(ends.second);
  }

  void post(int rank) {
    for (TreeNode::Message& message : nodes_[rank].take_messages()) {
      links_[{rank, message.peer}].push_back(std::move(message.text));
    }
  }

  std::map<int, size_t> host_of_;
  std::deque<TreeNode> nodes_;
  std::map<Ends, std::deque<std::string>> links_;
};

struct Scale {
  int hosts;
  int ranks_each;
  int steps;
  int most_messages;
};

class TreeAtScale : public testing::TestWithParam<Scale> {};

TEST_P(TreeAtScale, ACachedRequestTakesLogarithmicStepsAndFewSmallMessagesAtEachRank) {
  const Scale scale = GetParam();
  SimulatedTree tree(equal_hosts(scale.hosts, scale.ranks_each));
  const Request request = allreduce("encoder.layers.11.attention.output.weight", kGlobalSet, {4096, 1024});
  tree.announce_on_all(request);
  EXPECT_GT(tree.settle().longest_message, request.name.size());
  tree.drop_decisions();

  tree.announce_on_all(request);
  const SimulatedTree::Cost cost = tree.settle();

  EXPECT_EQ(cost.steps, scale.steps);
  EXPECT_EQ(cost.most_messages, scale.most_messages);
  EXPECT_LE(cost.longest_message, 10U);
  EXPECT_EQ(cost.messages_between_hosts, 2 * (scale.hosts - 1));
  for (int rank = 0; rank < tree.size(); ++rank) {
    ASSERT_THAT(test::names(tree.take_decisions(rank)), ElementsAre(request.name)) << rank;
  }
}

// These are the figures of docs/mpi.md.
INSTANTIATE_TEST_SUITE_P(Tree, TreeAtScale,
                         testing::Values(Scale{8, 8, 4, 28}, Scale{64, 8, 6, 30}, Scale{512, 8, 8, 32},
                                         Scale{4096, 1, 8, 18}));

TEST(Tree, EveryRankHasOneParentWhoseBranchHoldsIt) {
  const std::vector<RankSet> hosts = {{0, 3, 4}, {1}, RankSet::range(5, 90), {2, 90}};
  int links = 0;
  for (int rank = 0; rank <= 90; ++rank) {
    const TreePosition position = position_in_tree(hosts, rank);
    EXPECT_EQ(position.parent < 0, rank == 0);
    for (const TreePosition::Child& child : position.children) {
      const TreePosition below = position_in_tree(hosts, child.rank);
      RankSet branch = {child.rank};
      for (const TreePosition::Child& grandchild : below.children) branch.add(grandchild.branch);
      EXPECT_EQ(below.parent, rank);
      EXPECT_EQ(child.branch, branch);
      ++links;
    }
  }
  EXPECT_EQ(links, 90);
}

TEST(Tree, NoRankOfALargeHostHasMoreThanEightChildrenThere) {
  const std::vector<RankSet> hosts = equal_hosts(10, 128);
  for (int rank = 0; rank < 256; ++rank) {
    const auto is_here = [&](const TreePosition::Child& child) { return child.rank / 128 == rank / 128; };
    const TreePosition position = position_in_tree(hosts, rank);
    EXPECT_LE(std::ranges::count_if(position.children, is_here), 8) << rank;
    EXPECT_LE(position.children.size(), rank % 128 == 0 ? 16U : 8U) << rank;
  }
}

TEST(Tree, AMismatchDeepInABranchNamesItsRankOnAllRanks) {
  SimulatedTree tree(equal_hosts(20, 3));
  for (int rank = 0; rank < tree.size(); ++rank)
    tree.announce(rank, allreduce("x", kGlobalSet, {rank == 41 ? 5 : 4}));
  tree.settle();
  for (int rank = 0; rank < tree.size(); ++rank) {
    EXPECT_THAT(tree.take_decisions(rank).at(0).objection, HasSubstr("ranks 0-40, 42-59: [4]\n  rank 41:"));
  }
}

TEST(Tree, RanksAgreeOnOneOrderWhateverTheOrderOfRequestsMessagesAndJoins) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    SimulatedTree tree(equal_hosts(12, 2));
    const std::vector<RankSet> sets = {RankSet::range(0, 24), {3, 4, 5, 23}, RankSet::range(5, 20)};
    for (size_t set = 1; set < sets.size(); ++set) {
      tree.announce_on_all({.kind = Kind::kAddSet, .members = sets[set]});
      tree.settle();
    }
    tree.drop_decisions();

    std::vector<std::vector<Request>> to_do(tree.size());
    std::map<std::string, RankSet> skippers;
    for (int i = 0; i < 15; ++i) {
      sets[i % 3].for_each([&](int rank) {
        const bool skips = rank != 5 && random() % 8 == 0;
        skips ? skippers[cat(i)].add(rank) : to_do[rank].push_back(allreduce(cat(i), i % 3));
      });
    }
    for (auto& requests : to_do) {
      std::shuffle(requests.begin(), requests.end(), random);
      requests.insert(requests.begin(), {.kind = Kind::kJoin});
    }
    while (std::ranges::any_of(to_do, [](const auto& requests) { return !requests.empty(); })) {
      const int rank = static_cast<int>(random() % to_do.size());
      if (!to_do[rank].empty()) {
        tree.announce(rank, to_do[rank].back());
        to_do[rank].pop_back();
      }
      tree.deliver_one(random);
    }
    tree.settle();

    const Batch order = tree.take_decisions(0);
    ASSERT_EQ(order.size(), 16U) << seed;
    EXPECT_EQ(order.back().key.request->kind, Kind::kJoin);
    for (const Decision& decision : order) EXPECT_EQ(decision.absent, skippers[decision.key.request->name]);
    for (int rank = 1; rank < tree.size(); ++rank) {
      const auto own_part = [&](Batch batch) {
        std::erase_if(
            batch, [&](const Decision& decision) { return !sets[decision.key.request->set].contains(rank); });
        return test::names(batch);
      };
      EXPECT_EQ(own_part(tree.take_decisions(rank)), own_part(order)) << seed;
    }
  }
}

TEST(Tree, AMessageIsDecidedOnlyOnTheWayToItsTwoRanks) {
  SimulatedTree tree(equal_hosts(3, 2));
  tree.announce(5, test::message(Kind::kSend, 1));
  tree.announce(1, test::message(Kind::kReceive, kAnySource));
  tree.settle();

  for (const int rank : {1, 5}) EXPECT_EQ(tree.take_decisions(rank).size(), 2U);
  for (const int rank : {2, 3}) EXPECT_TRUE(tree.take_decisions(rank).empty());
}

TEST(Tree, ATimeoutDoesNotBlameARankWhoseAnnouncementWasHeldBack) {
  SimulatedTree tree(equal_hosts(3, 2));
  for (const int rank : {5, 1, 4}) tree.announce(rank, test::new_group({5, 1, 4}));
  tree.settle();
  tree.drop_decisions();
  for (const int rank : {1, 5}) tree.announce(rank, allreduce("x", 1));
  for (const int rank : {1, 5}) tree.announce(timeout_warning(rank));
  tree.settle();

  tree.announce(timeout_announcement(1, key_of(allreduce("x", 1)), std::chrono::seconds(1)));
  tree.settle();

  EXPECT_THAT(tree.take_decisions(5).at(0).objection, HasSubstr("waiting for rank 4."));
}

TEST(Tree, AnotherThreadOfARankInJoinMayUseAGroup) {
  SimulatedTree tree(equal_hosts(2, 2));
  for (const int rank : {2, 3}) tree.announce(rank, test::new_group({2, 3}));
  tree.announce(3, {.kind = Kind::kJoin});
  tree.settle();
  tree.drop_decisions();

  for (const int rank : {2, 3}) tree.announce(rank, allreduce("x", 1));
  tree.settle();

  EXPECT_EQ(tree.take_decisions(3).size(), 1U);
}

TEST(Tree, ASetGoesOnAfterADepartureEndsTheJoinOfAMember) {
  SimulatedTree tree(equal_hosts(2, 3));
  tree.announce_on_all({.kind = Kind::kAddSet, .members = {1, 4, 5}});
  tree.settle();
  tree.announce(4, {.kind = Kind::kJoin});
  tree.announce(5, allreduce("x", 1));
  tree.announce(2, {.kind = Kind::kLeave});
  tree.settle();
  tree.drop_decisions();

  for (const int rank : {1, 4}) tree.announce(rank, allreduce("x", 1));
  tree.settle();

  const Batch decided = tree.take_decisions(5);
  ASSERT_THAT(test::names(decided), ElementsAre("x"));
  EXPECT_TRUE(decided[0].absent.empty());
}

TEST(Tree, TheDecisionNamesTheRankThatSubmittedLast) {
  SimulatedTree tree(equal_hosts(12, 4));
  for (int rank = 0; rank < tree.size(); ++rank) {
    if (rank != 43) tree.announce(rank, allreduce("a"));
  }
  tree.settle();
  tree.announce(43, allreduce("a"));
  tree.settle();
  EXPECT_EQ(tree.take_decisions(5).at(0).last_rank(), 43);
}

TEST(Tree, RequestsThatAreHeldBackCauseNoFalseDeadlockAndHideNoTrueOne) {
  SimulatedTree tree(equal_hosts(12, 4));
  const auto block = [&](int rank, const char* name) {
    tree.announce(rank, allreduce(name));
    for (int claims = 0; claims < 2; ++claims)
      tree.announce(blocked_announcement(rank, key_of(allreduce(name)), ""));
    tree.settle();
  };
  tree.announce(6, allreduce("b"));
  tree.announce(43, allreduce("a"));
  block(6, "a");
  block(43, "b");
  EXPECT_TRUE(tree.take_decisions(0).empty());
  block(21, "c");
  for (int rank = 0; rank < tree.size(); ++rank) {
    EXPECT_THAT(tree.take_decisions(rank).at(0).objection,
                HasSubstr("rank 21 waits in allreduce 'c', for ranks 6, 43"));
  }
}

}  // namespace
}  // namespace hvd::core
