#include "ops/shm/message_ring.h"

#include <gtest/gtest.h>

#include "tests/support/random.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

using ops::shm::LocalPeers;
using ops::shm::MessageRing;

constexpr size_t kRingBytes = ops::shm::kRingCells * sizeof(ops::shm::RingCell::text);

std::string message_of(size_t sender, size_t index, size_t size) {
  std::string text = cat(sender, ":", index, ";");
  while (text.size() < size) text += text;
  return text.substr(0, size);
}

/// Each of three ranks appends messages of these sizes. All must read all of them, whole and in one order.
void expect_one_order(const std::vector<size_t>& sizes) {
  constexpr int kWriters = 3;
  std::vector<std::vector<size_t>> senders(kWriters);
  on_hosts(kWriters, [&](LocalPeers& host, int rank) {
    MessageRing log(host);
    std::vector<size_t> read_from(kWriters);
    for (size_t sent = 0; senders[rank].size() < kWriters * sizes.size(); ++sent) {
      if (sent < sizes.size()) log.append(message_of(rank, sent, sizes[sent]));
      log.flush();
      while (const auto message = log.read()) {
        const size_t index = read_from.at(message->sender)++;
        EXPECT_TRUE(message->text == message_of(message->sender, index, sizes.at(index))) << index;
        senders[rank].push_back(message->sender);
      }
      if (sent >= sizes.size() || sent % 16 == 0) std::this_thread::yield();
    }
    EXPECT_FALSE(log.has_unsent());
  });
  EXPECT_TRUE(senders[0] == senders[1] && senders[0] == senders[2]);
}

TEST(MessageRing, AllReadOneOrderWhileTheRingWrapsAround) {
  Random random(1);
  std::vector<size_t> sizes;
  for (size_t total = 0; total < kRingBytes; total += sizes.back()) sizes.push_back(1 + random.below(400));
  expect_one_order(sizes);
}

TEST(MessageRing, CarriesMessagesLargerThanTheRing) {
  expect_one_order({1, kRingBytes * 3 / 2, 52, 53, kRingBytes, 104});
}

/// Appends three rings' worth, and reads it back.
void flood(MessageRing& log) {
  log.append(std::string(3 * kRingBytes, 'x'));
  EXPECT_TRUE(log.has_unsent());
  EXPECT_TRUE(eventually([&] {
    log.flush();
    return log.read().has_value();
  }));
}

TEST(MessageRing, WakesASleepingReaderThatWouldHoldUpTheWriter) {
  on_hosts(2, [](LocalPeers& host, int rank) {
    MessageRing log(host);
    if (rank == 0) {
      flood(log);
      return log.alert(1);
    }
    const auto give_up = ops::Clock::now() + std::chrono::seconds(15);
    do {
      host.waiter().doorbell().sleep_in_background(std::chrono::seconds(15));
      ASSERT_TRUE(ops::Clock::now() < give_up) << "nobody rang";
    } while (!log.read());
  });
}

TEST(MessageRing, ARankThatHasLeftHoldsUpNobody) {
  on_hosts(2, [](LocalPeers& host, int rank) {
    MessageRing log(host);
    if (rank == 0) flood(log);
  });
}

}  // namespace
}  // namespace hvd::test
