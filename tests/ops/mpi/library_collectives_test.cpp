#include "ops/mpi/library_collectives.h"

#include <unistd.h>

#include <barrier>

#include "ops/cpu/kernels.h"
#include "tests/support/errors.h"
#include "tests/support/simulated_mpi.h"

namespace hvd::ops::mpi {
namespace {

using testing::_;
using testing::Return;

/// Rank `rank` of three, whose waits are given up at their first check if `gives_up`.
struct MockedRank {
  explicit MockedRank(int rank, bool gives_up = false)
      : context{{.has_threads = true}, {&library, Comm{7}, rank, 3}, &waiter} {
    if (gives_up) waiter.set_check([] { fail(ErrorCode::kPeerLost, "given up"); });
    ON_CALL(library, test).WillByDefault(Return(true));
  }

  testing::NiceMock<MockLibrary> library;
  Doorbell doorbell;
  Waiter waiter{doorbell, /*crowded=*/true};
  Context context;
};

void sum_by(LibraryCollectives& collectives, std::span<float> values) {
  const Bytes bytes = std::as_writable_bytes(values);
  Stages none;
  collectives.allreduce(PieceStream(std::array{Piece{bytes.data(), bytes.data(), bytes.size()}}), {}, none);
}

constexpr std::array kAllThree{0, 1, 2};
constexpr std::array kFirstTwo{0, 1};

TEST(LibraryCollectives, AllGetTheSameBitsFromAnMpiThatAddsInAnotherOrderOnEachRank) {
  constexpr int kRanks = 11;
  std::vector<RankSet> hosts(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) hosts[rank].add(rank);
  const std::vector<int> ranks = RankSet::range(0, kRanks).to_vector();
  std::vector<const std::byte*> inputs(kRanks);
  std::barrier meeting(kRanks);
  SimulatedCluster(hosts).run([&](const SimulatedCluster::Member& self) {
    EXPECT_CALL(self.mpi, allreduce)
        .WillRepeatedly([&](Comm, ConstBytes in, Bytes out, DType dtype, Combine combine) {
          inputs[self.rank] = in.data();
          meeting.arrive_and_wait();
          std::vector<const std::byte*> sources = inputs;
          // Some ranks agree with the first, also below a parent that does not.
          std::rotate(sources.begin(),
                      sources.begin() + std::array{0, 0, 3, 0, 4, 5, 4, 7, 8, 0, 10}[self.rank],
                      sources.end());
          cpu::reduce({dtype, combine}, sources, 0, out.data(), out.size());
          meeting.arrive_and_wait();
          return Transfer{};
        });
    LibraryCollectives collectives(self.context, ranks, self.rank);
    std::vector<float> exact(1000, 2);
    sum_by(collectives, exact);
    EXPECT_EQ(exact.back(), 2 * kRanks);
    EXPECT_LE(self.mpi.take_traffic().longest_message, sizeof(uint64_t));
    float value = self.rank == 0 ? 1e9F : self.rank == 1 ? -1e9F : 1;
    sum_by(collectives, {&value, 1});
    EXPECT_EQ(value, kRanks - 2);
  });
}

TEST(LibraryCollectives, WhatMpiWasGivenOutlivesAWaitThatIsGivenUp) {
  ConstBytes read;
  Bytes written;
  {
    MockedRank self(0, /*gives_up=*/true);
    EXPECT_CALL(self.library, allreduce)
        .WillOnce(
            testing::DoAll(testing::SaveArg<1>(&read), testing::SaveArg<2>(&written), Return(Transfer{1})));
    EXPECT_CALL(self.library, test).WillRepeatedly(Return(false));
    EXPECT_CALL(self.library, cancel).Times(0);
    LibraryCollectives collectives(self.context, kAllThree, 0);
    std::vector<float> values(100, 5);
    EXPECT_TRUE(test::fails(ErrorCode::kPeerLost, "given up", [&] { sum_by(collectives, values); }));
  }
  // AddressSanitizer would object if either had been freed.
  std::ranges::copy(read, written.begin());
  EXPECT_EQ(reinterpret_cast<const float*>(written.data())[99], 5);
}

TEST(LibraryCollectives, SomeRanksMakeOneCommunicatorAndFreeIt) {
  MockedRank self(0);
  EXPECT_CALL(self.library, subset(Comm{7}, _)).WillOnce(Return(Comm{8}));
  EXPECT_CALL(self.library, broadcast(Comm{8}, _, 0)).Times(2);
  EXPECT_CALL(self.library, free(Comm{8}));
  LibraryCollectives collectives(self.context, kFirstTwo, 0);
  std::byte data{};
  Stages none;
  for (int call = 0; call < 2; ++call)
    collectives.broadcast(PieceStream(std::array{Piece{&data, &data, 1}}), 0, none);
}

TEST(LibraryCollectives, TheWaitForACommunicatorCanBeGivenUp) {
  /// Its call never returns, as if a peer had died.
  struct StuckLibrary : MockLibrary {
    Comm subset(Comm, std::span<const int>) override {
      while (true) pause();
    }
  };
  // Never destroyed, since the thread that makes the communicator outlives the wait.
  static auto* const kLibrary = new testing::NiceMock<StuckLibrary>;
  testing::Mock::AllowLeak(kLibrary);
  ON_CALL(*kLibrary, test).WillByDefault(Return(true));
  MockedRank self(0, /*gives_up=*/true);
  EXPECT_TRUE(test::fails(ErrorCode::kPeerLost, "given up", [&] {
    self.context.subcommunicators.make({kLibrary, {}, 0, 3}, kFirstTwo, self.waiter);
  }));
}

TEST(LibraryCollectives, WithoutThreadsOnlyTheWholeJobHasACommunicator) {
  MockedRank self(0);
  self.context.has_threads = false;
  EXPECT_TRUE(LibraryCollectives::can_join(self.context, kAllThree));
  EXPECT_FALSE(LibraryCollectives::can_join(self.context, kFirstTwo));
}

}  // namespace
}  // namespace hvd::ops::mpi
