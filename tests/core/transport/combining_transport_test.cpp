#include "core/transport/combining_transport.h"

#include <gmock/gmock.h>

#include "tests/support/random.h"
#include "tests/support/ranks.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;

/// The transports of many ranks, all used by the test's thread. A rank runs only when it announces or its
/// doorbell has rung, so a missing wake-up shows as a missing decision.
class SleepingRanks {
 public:
  explicit SleepingRanks(int size) : ranks_(size), decisions_(size) {
    const std::string job = unique_job();
    on_threads(size, [&](int rank) {
      ranks_[rank] = std::make_unique<CombiningTransport>(rendezvous_of(job, rank, size), Options());
    });
  }

  CombiningTransport& operator[](int rank) { return *ranks_[rank]; }
  const std::vector<int>& decisions() const { return decisions_; }

  void announce(int rank, const Request& request) {
    ranks_[rank]->announce(std::array{Announcement{key_of(request), {rank}, rank}});
    drive(rank);
  }

  /// Returns how many ranks were woken.
  int settle() {
    int woken = 0;
    for (int before = -1; std::exchange(before, woken) != woken;) {
      for (size_t rank = 0; rank < ranks_.size(); ++rank) {
        if (!ranks_[rank]->waiter().doorbell().leave()) continue;
        drive(rank);
        ++woken;
      }
    }
    return woken;
  }

 private:
  void drive(size_t rank) {
    for (Batch batch; ranks_[rank]->receive(batch);) decisions_[rank] += static_cast<int>(batch.size());
  }

  std::vector<std::unique_ptr<CombiningTransport>> ranks_;
  std::vector<int> decisions_;
};

class ManyRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(OneHost, ManyRanks, testing::Values(16, 32, 64, 128));

TEST_P(ManyRanks, EachReadsOneCellOfTheRingAndTurnsToAFewOthersForACall) {
  const int size = GetParam();
  SleepingRanks ranks(size);
  std::vector<int> order = RankSet::range(0, size).to_vector();
  Random random(size);
  const auto cells_read = [&](int rank) { return ranks[rank].peers().member(rank).ring_cursor.load(); };
  for (int round = 1; round <= 3; ++round) {
    std::vector<size_t> accesses(size);
    std::vector<size_t> cells(size);
    for (int rank = 0; rank < size; ++rank) {
      accesses[rank] = ranks[rank].peers().peer_accesses();
      cells[rank] = cells_read(rank);
    }
    random.shuffle(order);
    int woken = 0;
    for (const int rank : order) {
      ranks.announce(rank, round == 3 ? Request{.kind = Kind::kBarrier} : allreduce("loss"));
      woken += ranks.settle();
    }
    ASSERT_THAT(ranks.decisions(), testing::Each(round));
    EXPECT_LE(woken, 2 * size);
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_EQ(cells_read(rank) - cells[rank], 1U) << rank;
      // It wakes its children and the root, writes to its parent, and sees whether to wake that.
      EXPECT_LE(ranks[rank].peers().peer_accesses() - accesses[rank], kTreeFanOut + 3) << rank;
    }
  }
}

TEST(CombiningTransport, AParentThatHasNotComeYetIsNotWoken) {
  SleepingRanks ranks(12);
  for (int rank = 11; rank > 0; --rank) ranks.announce(rank, allreduce("loss"));
  EXPECT_EQ(ranks.settle(), 0);
  ranks.announce(0, allreduce("loss"));
  ranks.settle();
  EXPECT_THAT(ranks.decisions(), testing::Each(1));
}

TEST(CombiningTransport, ARecallWakesTheRanksThatMustAnnounceAgain) {
  SleepingRanks ranks(12);
  for (int rank = 1; rank < 12; ++rank) ranks.announce(rank, allreduce("loss"));
  ranks.announce(0, {.kind = Kind::kJoin});
  ranks.settle();
  EXPECT_THAT(ranks.decisions(), testing::Each(1));
}

TEST(CombiningTransport, AParentIsWokenWhenItsPipeIsFull) {
  SleepingRanks ranks(9);
  const Request request = allreduce(std::string(40'000, 'n'));
  ranks.announce(8, request);
  EXPECT_TRUE(ranks[8].has_unsent());
  EXPECT_EQ(ranks.settle(), 1);
  ranks[8].check_peers();
  EXPECT_FALSE(ranks[8].has_unsent());
}

TEST(CombiningTransport, RuntimesTakeRequestsInAnyOrderOnOverlappingSetsAndJoin) {
  constexpr int kSize = 11;
  on_ranks(kSize, [](Runtime& runtime, int rank) {
    const int upper = runtime.add_process_set(RankSet::range(1, kSize));
    Random random(rank);
    std::vector<int> order = RankSet::range(0, rank == 0 ? 4 : 8).to_vector();
    for (int round = 0; round < 5; ++round) {
      std::vector<Floats> values(8, Floats(3, static_cast<float>(round)));
      std::vector<Handle> operations(8);
      random.shuffle(order);
      for (const int i : order) operations[i] = runtime.submit(sum_of(values[i], cat(i), i < 4 ? 0 : upper));
      for (const int i : order) {
        runtime.wait(*operations[i]);
        EXPECT_EQ(values[i][2], round * (i < 4 ? kSize : kSize - 1));
      }
    }
    for (int step = 0; step < rank; ++step) EXPECT_EQ(sum_over_ranks(runtime, 1), kSize - 1 - step);
    EXPECT_EQ(runtime.join(), kSize - 1);
  });
}

TEST(CombiningTransport, EvenAShortTimeLimitNamesOnlyTheMissingRank) {
  constexpr int kSize = 10;
  SleepingRanks ranks(kSize);
  for (int rank = 2; rank < kSize; ++rank) ranks.announce(rank, allreduce("x"));
  const Key key = key_of(allreduce("x"));
  ranks[0].announce(std::array{Announcement{key, {0}, 0}, timeout_warning(0),
                               timeout_announcement(0, key, std::chrono::milliseconds(1))});
  Batch batch;
  ASSERT_FALSE(ranks[0].receive(batch));
  ranks.settle();
  ASSERT_TRUE(eventually([&] { return ranks[0].receive(batch); }));
  EXPECT_THAT(batch.at(0).objection, testing::HasSubstr("waiting for rank 1."));
}

}  // namespace
}  // namespace hvd::test
