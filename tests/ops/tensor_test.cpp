#include "ops/tensor.h"

#include <gtest/gtest.h>

#include <cstring>
#include <numeric>

#include "ops/cpu/checksum.h"
#include "tests/support/errors.h"
#include "tests/support/random.h"

namespace hvd::test {
namespace {

using ops::DType;
using ops::Shape;

/// Random bytes, seen with the dimensions in a random order and with random gaps.
struct ScatteredTensor {
  ScatteredTensor(DType dtype, const Shape& shape, Random& random) : strides(shape.size()) {
    std::vector<size_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    random.shuffle(order);
    int64_t span = 1;
    for (const size_t dim : order) {
      strides[dim] = random.below(4) == 0 ? span * 2 : span;
      span = strides[dim] * shape[dim];
    }
    memory.resize(span * size_of(dtype));
    for (std::byte& byte : memory) byte = static_cast<std::byte>(random.bits());
    view = {memory.data(), dtype, ops::Device::kCpu, 0, shape, ops::canonical_strides(shape, strides)};
  }

  size_t offset_of(int64_t element) const {
    int64_t offset = 0;
    for (size_t dim = strides.size(); dim-- > 0; element /= view.shape[dim]) {
      offset += element % view.shape[dim] * strides[dim];
    }
    return offset * size_of(view.dtype);
  }

  Shape strides;
  std::vector<std::byte> memory;
  ops::Tensor view;
};

TEST(Tensor, EachLayoutHasOneSpelling) {
  const auto canonical = [](const Shape& shape, const Shape& strides) {
    return ops::canonical_strides(shape, strides);
  };
  EXPECT_EQ(canonical({2, 3}, {3, 1}), Shape());
  EXPECT_EQ(canonical({2, 1, 3}, {3, 99, 1}), Shape());
  EXPECT_EQ(canonical({0, 3}, {1, 7}), Shape());
  EXPECT_EQ(canonical({2, 1, 3}, {1, 99, 2}), Shape({1, 0, 2}));
}

TEST(Tensor, IsDenseOnlyWithNeitherGapsNorOverlaps) {
  const auto dense = [](const Shape& shape, const Shape& strides) {
    return ops::is_dense({.shape = shape, .strides = strides});
  };
  EXPECT_TRUE(dense({2, 3}, {}));
  EXPECT_TRUE(dense({2, 1, 3}, {1, 0, 2}));
  EXPECT_TRUE(dense({2, 3, 4, 5}, {60, 1, 15, 3}));
  EXPECT_FALSE(dense({2, 3}, {4, 1}));
  EXPECT_FALSE(dense({2, 3}, {0, 1}));
  EXPECT_FALSE(dense({2, 2}, {1, 1}));
  EXPECT_FALSE(dense({3}, {-1}));
}

TEST(Tensor, CopiesBetweenAnyLayoutsAndLeavesTheGapsAlone) {
  for (int seed = 0; seed < 400; ++seed) {
    Random random(seed);
    const auto dtype = static_cast<DType>(random.below(ops::kDTypes.size()));
    Shape shape(random.below(5));
    for (int64_t& size : shape) size = random.below(20) == 0 ? 0 : 1 + random.below(4);
    const ScatteredTensor from(dtype, shape, random);
    const ScatteredTensor to(dtype, shape, random);
    std::vector<std::byte> expected = to.memory;
    for (int64_t i = 0; i < ops::element_count(shape); ++i) {
      std::memcpy(&expected[to.offset_of(i)], &from.memory[from.offset_of(i)], size_of(dtype));
    }
    ops::copy(from.view, to.view);
    ASSERT_TRUE(to.memory == expected) << "seed " << seed;
    ASSERT_EQ(ops::cpu::checksum(from.view), ops::cpu::checksum(to.view)) << "seed " << seed;
  }
}

TEST(Tensor, ChecksumNoticesOneBitAndTheSeed) {
  Random random(1);
  ScatteredTensor tensor(DType::kFloat32, {3, 5}, random);
  const uint64_t before = ops::cpu::checksum(tensor.view);
  EXPECT_NE(ops::cpu::checksum(tensor.view, 1), before);
  tensor.memory[tensor.offset_of(14)] ^= std::byte{1};
  EXPECT_NE(ops::cpu::checksum(tensor.view), before);
}

TEST(Tensor, CountsBytesBeyondFourGiB) {
  const ops::Tensor tensor{.dtype = DType::kFloat64, .shape = {1 << 20, 1 << 13}};
  EXPECT_EQ(tensor.size_bytes(), size_t{1} << 36);
}

}  // namespace
}  // namespace hvd::test
