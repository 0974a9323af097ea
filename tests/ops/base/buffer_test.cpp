#include "ops/base/buffer.h"

#include <gtest/gtest.h>

#include <vector>

#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

TEST(Buffer, ALoopGetsItsBlockBackForASimilarSize) {
  for (const size_t size : {size_t{1} << 20, size_t{32} << 20}) {
    // A huge block is kept only from the second request on.
    EXPECT_EQ(ops::Buffer(size).size(), size);
    const std::byte* block = ops::Buffer(size).data();
    const ops::Buffer again(size - 1000);
    EXPECT_EQ(again.data(), block);
    EXPECT_EQ(again.size(), size - 1000);
    EXPECT_NE(ops::Buffer(size).data(), block);
  }
}

TEST(Buffer, ThreadsNeverHoldTheSameBlock) {
  on_threads(4, [](int thread) {
    const auto mark = static_cast<std::byte>(thread);
    std::vector<ops::Buffer> held(3);
    for (size_t turn = 0; turn < 600; ++turn) {
      ops::Buffer& buffer = held[turn % held.size()];
      if (buffer.data() != nullptr) {
        ASSERT_EQ(buffer.data()[0], mark);
        ASSERT_EQ(buffer.data()[buffer.size() - 1], mark);
      }
      buffer = ops::Buffer((size_t{128} << 10) << (turn % 5));
      buffer.data()[0] = buffer.data()[buffer.size() - 1] = mark;
    }
  });
}

}  // namespace
}  // namespace hvd::test
