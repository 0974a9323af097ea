#include "ops/footprint.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>

namespace hvd::ops {
namespace {

std::array<std::byte, 4096> memory;

Tensor view_at(int64_t start, const Shape& shape, const Shape& strides) {
  return {.data = memory.data() + start,
          .dtype = DType::kUInt8,
          .shape = shape,
          .strides = canonical_strides(shape, strides)};
}

bool overlap(const Tensor& a, const Tensor& b) { return may_overlap(Footprint(a), Footprint(b)); }

TEST(Footprint, TellsApartViewsThatTouchOrInterleave) {
  EXPECT_FALSE(overlap(view_at(0, {8}, {1}), view_at(8, {8}, {1})));
  EXPECT_FALSE(overlap(view_at(0, {8}, {1}), view_at(3, {0}, {1})));
  EXPECT_FALSE(overlap(view_at(0, {9, 2}, {5, 1}), view_at(2, {9, 3}, {5, 1})));
  EXPECT_FALSE(overlap(view_at(40, {9}, {-5}), view_at(1, {9}, {5})));
  EXPECT_FALSE(overlap(view_at(0, {9, 3}, {12, 2}), view_at(6, {9, 3}, {12, 2})));
  EXPECT_FALSE(overlap(view_at(0, {2, 4}, {20, 1}), view_at(5, {10}, {1})));
}

TEST(Footprint, NeverMissesASharedByte) {
  std::minstd_rand random(1);
  const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  const auto draw_view = [&](std::set<int64_t>& bytes) {
    const Shape shape = {draw(1, 4), draw(1, 4)};
    const Shape strides = {draw(-12, 12), draw(-4, 4)};
    const int64_t start = draw(100, 120);
    for (int64_t row = 0; row < shape[0]; ++row) {
      for (int64_t column = 0; column < shape[1]; ++column) {
        bytes.insert(start + row * strides[0] + column * strides[1]);
      }
    }
    return view_at(start, shape, strides);
  };
  for (int turn = 0; turn < 5000; ++turn) {
    std::set<int64_t> of_a;
    std::set<int64_t> of_b;
    const Tensor a = draw_view(of_a);
    const Tensor b = draw_view(of_b);
    of_a.merge(of_b);  // What both have stays behind.
    EXPECT_TRUE(of_b.empty() || overlap(a, b)) << "turn " << turn;
  }
}

}  // namespace
}  // namespace hvd::ops
