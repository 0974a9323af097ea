#include "ops/shm/exchanger.h"

#include "tests/support/random.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

TEST(Exchanger, ARankThatComesAloneCancels) {
  on_hosts(2, [](ops::shm::LocalPeers& host, int rank) {
    ops::shm::Exchanger exchanger(host);
    for (int attempt = 0; rank == 0 && attempt < 3; ++attempt) {
      EXPECT_FALSE(exchanger.exchange([] { return false; }));
    }
  });
}

TEST(Exchanger, AllPassOrNoneWhileRanksGiveUpAtRandom) {
  on_hosts(3, [](ops::shm::LocalPeers& host, int rank) {
    ops::shm::Exchanger exchanger(host);
    Random random(rank);
    const auto number = [](int round, int position) { return static_cast<std::byte>(3 * round + position); };
    for (int round = 0; round < 300; ++round) {
      exchanger.offer().front() = exchanger.offer().back() = number(round, rank);
      const int patience = round % 2 == 0 ? 20 : 2000;
      while (!exchanger.exchange([&] { return random.below(patience) == 0; })) continue;
      for (int position = 0; position < 3; ++position) {
        EXPECT_EQ(exchanger.offer_of(position)[0], number(round, position));
        EXPECT_EQ(exchanger.offer_of(position)[ops::shm::kOfferSize - 1], number(round, position));
      }
    }
  });
}

}  // namespace
}  // namespace hvd::test
