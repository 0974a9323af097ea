#include "ops/cpu/zero_blocks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace hvd::ops::cpu {
namespace {

/// Sends `data` into memory that holds other bytes, and returns the length of the message.
size_t length_after_round_trip(const std::vector<std::byte>& data) {
  std::vector<std::byte> spare(data.size());
  std::vector<std::byte> received(data.size(), std::byte{0xee});
  const ConstBytes message = drop_zero_blocks(data, spare.data());
  std::ranges::copy(message, received.begin());
  restore_zero_blocks(received, message.size());
  EXPECT_EQ(received, data);
  return message.size();
}

TEST(ZeroBlocks, OneBitAnywhereSurvives) {
  for (const size_t size : {1, 255, 256, 257, 512, 2400}) {
    for (size_t at = 0; at < size; at += 7) {
      std::vector<std::byte> data(size);
      data[at] = std::byte{0x80};
      EXPECT_LE(length_after_round_trip(data), std::min<size_t>(size, 256 + size % 256 + 2));
    }
  }
}

TEST(ZeroBlocks, EveryPatternOfBlocksComesBack) {
  constexpr size_t kBlocks = 9;
  for (unsigned pattern = 0; pattern < 1U << kBlocks; ++pattern) {
    std::vector<std::byte> data(kBlocks * 256 + 5);
    for (size_t at = 0; at < data.size(); ++at) {
      if ((pattern >> (at / 256) & 1) == 0) data[at] = static_cast<std::byte>(1 + at % 251);
    }
    const auto zeros = static_cast<size_t>(__builtin_popcount(pattern));
    EXPECT_EQ(length_after_round_trip(data), zeros < 2 ? data.size() : data.size() - zeros * 256 + 2);
  }
}

TEST(ZeroBlocks, DenseDataIsNotCopied) {
  const std::vector<std::byte> data(4096, std::byte{1});
  EXPECT_EQ(drop_zero_blocks(data, nullptr).data(), data.data());
}

}  // namespace
}  // namespace hvd::ops::cpu
