#include "ops/cpu/int8.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "ops/cpu/half.h"

namespace hvd::ops::cpu {
namespace {

using Encoded = std::vector<std::byte>;
using Floats = std::vector<float>;

template <class T>
Encoded encoded(DType dtype, const std::vector<T>& values, float* residual = nullptr,
                const std::byte* addend = nullptr, Isa isa = best_isa()) {
  Encoded out(int8_size(values.size()));
  const Int8Source source{dtype, std::as_bytes(std::span(values)).data(), values.size(), 0.75F, residual};
  out.resize(encode_int8(source, {&addend, addend != nullptr ? 1U : 0U}, out.data(), isa) - out.data());
  return out;
}

/// Everything that two rounds with an addend and a residual produce.
template <class T>
Encoded all_bits(DType dtype, const Floats& numbers, Isa isa) {
  const std::vector<T> values(numbers.begin(), numbers.end());
  Floats residual(values.size());
  const Encoded first = encoded(dtype, values, residual.data(), nullptr, isa);
  Encoded bits = encoded(dtype, values, residual.data(), first.data(), isa);
  Encoded decoded(values.size() * sizeof(T));
  const std::byte* cursor = bits.data();
  decode_int8(cursor, dtype, decoded.data(), values.size(), isa);
  EXPECT_EQ(cursor, bits.data() + bits.size());
  for (const auto part : {std::as_bytes(std::span(decoded)), std::as_bytes(std::span(residual))}) {
    bits.insert(bits.end(), part.begin(), part.end());
  }
  return bits;
}

TEST(Int8, EveryInstructionSetGivesTheSameBits) {
  std::mt19937 random(1);
  Floats numbers(40 * kInt8Block + 37);
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] =
        std::ldexp(std::normal_distribution<float>()(random), static_cast<int>(i / kInt8Block) * 6 - 130);
  }
  numbers[20 * kInt8Block + 3] = NAN;
  numbers[22 * kInt8Block + 3] = -INFINITY;
  for (const Isa isa : {Isa::kAvx2, Isa::kAvx512}) {
    if (isa > best_isa()) continue;
    EXPECT_EQ(all_bits<float>(DType::kFloat32, numbers, isa),
              all_bits<float>(DType::kFloat32, numbers, Isa::kPortable));
    EXPECT_EQ(all_bits<double>(DType::kFloat64, numbers, isa),
              all_bits<double>(DType::kFloat64, numbers, Isa::kPortable));
    EXPECT_EQ(all_bits<Float16>(DType::kFloat16, numbers, isa),
              all_bits<Float16>(DType::kFloat16, numbers, Isa::kPortable));
    EXPECT_EQ(all_bits<BFloat16>(DType::kBFloat16, numbers, isa),
              all_bits<BFloat16>(DType::kBFloat16, numbers, Isa::kPortable));
  }
}

TEST(Int8, TheResidualIsWhatRoundingLeftOut) {
  // Times 0.75, the largest is 127 steps of 3.
  Floats residual(4);
  const Encoded bytes = encoded(DType::kFloat32, Floats{-508, 5, 6, 1}, residual.data());
  Floats decoded(4);
  const std::byte* cursor = bytes.data();
  EXPECT_TRUE(decode_int8(cursor, DType::kFloat32, reinterpret_cast<std::byte*>(decoded.data()), 4));
  EXPECT_EQ(decoded, (Floats{-381, 3, 6, 0}));
  EXPECT_EQ(residual, (Floats{0, 0.75F, -1.5F, 0.75F}));
}

TEST(Int8, AZeroBlockTakesOnlyItsScaleAndKeepsItsResidual) {
  Floats residual(kInt8Block, 0.5F);
  EXPECT_EQ(encoded(DType::kFloat32, Floats(kInt8Block), residual.data()).size(), sizeof(float));
  EXPECT_EQ(residual, Floats(kInt8Block, 0.5F));
}

TEST(Int8, ASumTooLargeForFloat16IsAnOverflow) {
  const std::vector values(2, Float16(60000.0F));
  const Encoded once = encoded(DType::kFloat16, values);
  const Encoded twice = encoded(DType::kFloat16, values, nullptr, once.data());
  Encoded decoded(2 * sizeof(Float16));
  const std::byte* cursor = once.data();
  EXPECT_TRUE(decode_int8(cursor, DType::kFloat16, decoded.data(), 2));
  cursor = twice.data();
  EXPECT_FALSE(decode_int8(cursor, DType::kFloat16, decoded.data(), 2));
}

}  // namespace
}  // namespace hvd::ops::cpu
