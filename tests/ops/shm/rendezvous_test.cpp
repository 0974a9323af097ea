#include "ops/shm/rendezvous.h"

#include <gtest/gtest.h>

#include <csignal>

#include "tests/support/errors.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

using namespace std::chrono_literals;
using ops::ErrorCode;

void arrive(ops::shm::RendezvousOptions options, ops::Duration timeout = 10s) {
  options.timeout = timeout;
  ops::shm::meet(options, [](const ops::File& /*memory*/) {});
}

TEST(Rendezvous, RanksInOneProcessShareAMappingSoThatThreadSanitizerSeesThem) {
  std::array<const std::byte*, 2> addresses{};
  on_hosts(2, [&](ops::shm::LocalPeers& host, int rank) { addresses[rank] = host.segment().slot(0, 0); });
  EXPECT_EQ(addresses[0], addresses[1]);
}

TEST(Rendezvous, ATimeoutNamesTheMissingRanksToAllWhoCame) {
  const std::string job = unique_job();
  on_threads(2, [&](int index) {
    EXPECT_TRUE(fails(ErrorCode::kPeerLost, "ranks 1, 3 did not reach init() within 3 s",
                      [&] { arrive(rendezvous_of(job, index * 2, 4), 3s); }));
  });
}

TEST(Rendezvous, ATimeoutNamesAMissingLeader) {
  EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 0 did not reach init()",
                    [] { arrive(rendezvous_of(unique_job(), 1, 2), 20ms); }));
}

TEST(Rendezvous, TwoClaimsToOneRankFailEveryone) {
  const std::string job = unique_job();
  on_threads(3, [&](int index) {
    EXPECT_TRUE(fails(index == 0 ? ErrorCode::kMismatch : ErrorCode::kPeerLost, "two processes claim rank 1",
                      [&] { arrive(rendezvous_of(job, std::min(index, 1), 3)); }));
  });
}

TEST(Rendezvous, RanksMustAgreeOnTheirNumber) {
  const std::string job = unique_job();
  on_threads(2, [&](int rank) {
    EXPECT_TRUE(fails(rank == 0 ? ErrorCode::kMismatch : ErrorCode::kPeerLost, "rank 0 expects 2 ranks",
                      [&] { arrive(rendezvous_of(job, rank, 2 + rank)); }));
  });
}

TEST(Rendezvous, ARankThatFailsOnEnteringIsNamed) {
  const std::string job = unique_job();
  on_threads(3, [&](int rank) {
    if (rank == 2) {
      EXPECT_THROW(ops::shm::meet(rendezvous_of(job, rank, 3), [](const ops::File&) { interrupt(); }),
                   Interrupted);
    } else {
      EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 2 ended during init()",
                        [&] { arrive(rendezvous_of(job, rank, 3)); }));
    }
  });
}

TEST(Rendezvous, TheWaitCanBeInterrupted) {
  for (const int rank : {0, 1}) {
    ops::shm::RendezvousOptions options = rendezvous_of(unique_job(), rank, 2);
    options.check = interrupt;
    EXPECT_THROW(arrive(options), Interrupted);
  }
}

TEST(Rendezvous, SignalsDoNotShortenTheTimeout) {
  const auto previous = std::signal(SIGUSR1, [](int) {});
  const auto start = ops::Clock::now();
  {
    const std::jthread profiler([waiting = pthread_self()](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) pthread_kill(waiting, SIGUSR1);
    });
    EXPECT_TRUE(fails(ErrorCode::kPeerLost, "did not reach",
                      [] { arrive(rendezvous_of(unique_job(), 0, 2), 300ms); }));
  }
  EXPECT_GE((ops::Clock::now() - start) / 1ms, 250);
  std::signal(SIGUSR1, previous);
}

}  // namespace
}  // namespace hvd::test
