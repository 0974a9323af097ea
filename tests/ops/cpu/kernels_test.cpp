#include "ops/cpu/kernels.h"

#include <gtest/gtest.h>

#include <cmath>
#include <complex>
#include <functional>
#include <vector>

#include "ops/base/text.h"
#include "ops/cpu/half.h"
#include "tests/support/float_mode.h"
#include "tests/support/random.h"

namespace hvd::test {
namespace {

using ops::Combine;
using ops::DType;
using ops::Reduction;
using ops::cpu::BFloat16;
using ops::cpu::Float16;
using ops::cpu::Isa;
using Memory = std::vector<std::byte>;
using Number = std::complex<double>;

constexpr std::array kCombines{Combine::kSum, Combine::kMin, Combine::kMax, Combine::kProduct};
/// Two tiles, and a rest that fills no vector.
constexpr size_t kElements = 1024 + 13;

std::vector<Isa> usable_isas() {
  std::vector<Isa> isas;
  for (const Isa isa : {Isa::kPortable, Isa::kAvx2, Isa::kAvx512}) {
    if (isa <= ops::cpu::best_isa()) isas.push_back(isa);
  }
  return isas;
}

template <class T>
void push(Memory& memory, T value) {
  memory.resize(memory.size() + sizeof(T));
  std::memcpy(&memory[memory.size() - sizeof(T)], &value, sizeof(T));
}

void push_real(Memory& memory, DType dtype, double value) {
  switch (dtype) {
    case DType::kBool: return push(memory, std::trunc(value) != 0);
    case DType::kFloat16: return push(memory, Float16(static_cast<float>(value)));
    case DType::kBFloat16: return push(memory, BFloat16(static_cast<float>(value)));
    case DType::kFloat32: return push(memory, static_cast<float>(value));
    case DType::kFloat64: return push(memory, value);
    default:
      push(memory, static_cast<int64_t>(value));
      memory.resize(memory.size() - sizeof(int64_t) + size_of(dtype));
  }
}

Memory stored(DType dtype, const std::vector<Number>& values) {
  Memory memory;
  for (const Number value : values) {
    push_real(memory, real_part(dtype), value.real());
    if (is_complex(dtype)) push_real(memory, real_part(dtype), value.imag());
  }
  return memory;
}

/// Whole numbers, so small that every dtype holds them and every accumulator is exact.
std::vector<Number> small_numbers(DType dtype, Random& random) {
  const auto part = [&] {
    if (dtype == DType::kBool) return random.below(2);
    return dtype <= DType::kUInt64 ? random.below(12) : random.below(12) - 6;
  };
  std::vector<Number> values(kElements);
  for (Number& value : values) {
    value.real(part());
    if (is_complex(dtype)) value.imag(part());
  }
  return values;
}

Number combined(const Reduction& reduction, Number a, Number b) {
  switch (reduction.combine) {
    case Combine::kSum: return a + b;
    case Combine::kMin: return std::min(a.real(), b.real());
    case Combine::kMax: return std::max(a.real(), b.real());
    default: return is_complex(reduction.dtype) ? a * b : a.real() * b.real();
  }
}

Memory reduced(const Reduction& reduction, std::vector<Memory> sources, Isa isa, bool in_place = false) {
  std::vector<const std::byte*> pointers;
  pointers.reserve(sources.size());
  for (const Memory& source : sources) pointers.push_back(source.data());
  Memory separate(sources[0].size());
  Memory& out = in_place ? sources.back() : separate;
  const size_t head = size_of(reduction.dtype);  // A second call, so that there is an unaligned offset.
  ops::cpu::reduce(reduction, pointers, 0, out.data(), head, isa);
  ops::cpu::reduce(reduction, pointers, head, out.data() + head, out.size() - head, isa);
  return out;
}

/// Reduces one real value of each source, repeated so that the vector loop and its tail both get it.
void expect_reduces_to(const Reduction& reduction, const std::vector<double>& values, double expected) {
  const auto repeated = [&](double value) { return stored(reduction.dtype, std::vector<Number>(70, value)); };
  std::vector<Memory> sources(values.size());
  std::ranges::transform(values, sources.begin(), repeated);
  for (const Isa isa : usable_isas()) {
    EXPECT_TRUE(reduced(reduction, sources, isa) == repeated(expected))
        << name_of(reduction.dtype) << " " << bracketed(values) << ", isa " << static_cast<int>(isa);
  }
}

/// Calls `check` for each dtype with each op that it has.
void for_each_reduction(const std::function<void(Reduction)>& check) {
  for (size_t index = 0; index < ops::kDTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    for (const Combine combine : kCombines) {
      if (is_complex(dtype) && (combine == Combine::kMin || combine == Combine::kMax)) continue;
      SCOPED_TRACE(cat(name_of(dtype), ", op ", static_cast<int>(combine)));
      check({.dtype = dtype, .combine = combine});
    }
  }
}

TEST(Kernels, ReduceMatchesAScalarReference) {
  Random random(1);
  for_each_reduction([&](Reduction reduction) {
    std::vector<Number> total = small_numbers(reduction.dtype, random);
    std::vector<Memory> sources{stored(reduction.dtype, total)};
    for (int count = 2; count <= 4; ++count) {
      const std::vector<Number> next = small_numbers(reduction.dtype, random);
      sources.push_back(stored(reduction.dtype, next));
      for (size_t i = 0; i < kElements; ++i) total[i] = combined(reduction, total[i], next[i]);
      reduction.divisor = reduction.combine == Combine::kSum && count > 2 ? count : 1;
      reduction.postscale = count == 3 ? 0.5 : 1.0;
      std::vector<Number> scaled = total;
      for (Number& value : scaled) {
        value /= reduction.divisor;
        if (is_integer(reduction.dtype)) value = std::trunc(value.real());
        value *= reduction.postscale;
      }
      const Memory expected = stored(reduction.dtype, scaled);
      for (const Isa isa : usable_isas()) {
        EXPECT_TRUE(reduced(reduction, sources, isa) == expected) << count << " sources";
        EXPECT_TRUE(reduced(reduction, sources, isa, /*in_place=*/true) == expected) << count << " sources";
      }
    }
  });
}

TEST(Kernels, ScaleMatchesAScalarReference) {
  Random random(2);
  for (size_t index = 0; index < ops::kDTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    std::vector<Number> values = small_numbers(dtype, random);
    const Memory in = stored(dtype, values);
    for (Number& value : values) value *= 2.5;
    for (const Isa isa : usable_isas()) {
      Memory out(in.size());
      ops::cpu::scale(dtype, in.data(), out.data(), in.size(), 2.5, isa);
      EXPECT_TRUE(out == stored(dtype, values)) << name_of(dtype);
    }
  }
}

TEST(Kernels, EveryInstructionSetGivesTheSameBitsWhereResultsAreRounded) {
  Random random(3);
  for_each_reduction([&](Reduction reduction) {
    std::vector<Memory> sources;
    while (sources.size() < 3) {
      std::vector<Number> values(kElements);
      for (Number& value : values) value = {random.below(1 << 20) / 65521.0 - 8, random.below(999) / 97.0};
      sources.push_back(stored(reduction.dtype, values));
    }
    reduction.divisor = reduction.combine == Combine::kSum ? 3 : 1;
    reduction.postscale = 0.7;
    const Memory portable = reduced(reduction, sources, Isa::kPortable);
    for (const Isa isa : usable_isas()) {
      EXPECT_TRUE(reduced(reduction, sources, isa, /*in_place=*/true) == portable) << static_cast<int>(isa);
    }
  });
}

TEST(Kernels, AStreamingCopyWritesItsRangeAndNoMoreAtAnyAlignment) {
  Memory in;
  for (int value = 1; value < 256; ++value) push(in, static_cast<uint8_t>(value));
  for (size_t offset = 0; offset < 64; ++offset) {
    for (size_t size = 0; size < in.size(); ++size) {
      Memory out(in.size() + 128);
      Memory expected = out;
      std::copy_n(in.data() + 1, size, expected.data() + offset);
      ops::cpu::copy_streaming(in.data() + 1, out.data() + offset, size);
      ASSERT_EQ(out, expected) << offset << " " << size;
    }
  }
}

TEST(Kernels, ACopyWritesItsRangeAndNoMoreAtAnyAlignment) {
  Random random(2);
  Memory in(5000);
  for (std::byte& byte : in) byte = static_cast<std::byte>(random.below(256));
  for (size_t offset = 0; offset <= 64; ++offset) {
    for (const size_t size : {2047, 2048, 2049, 2112, 4096, 4999}) {
      Memory out(in.size() + 128);
      Memory expected = out;
      std::copy_n(in.data() + in.size() - size, size, expected.data() + offset);
      ops::cpu::copy(in.data() + in.size() - size, out.data() + offset, size);
      ASSERT_EQ(out, expected) << offset << " " << size;
    }
  }
}

TEST(Kernels, TheIdentityChangesNothing) {
  for_each_reduction([&](const Reduction& reduction) {
    const Memory values = stored(reduction.dtype, {{-100, 3}, {1, -2}, {0, 1}, {100, 5}});
    Memory identity(values.size());
    ops::cpu::fill_identity(reduction.dtype, reduction.combine, identity.data(), identity.size());
    EXPECT_TRUE(reduced(reduction, {identity, values}, ops::cpu::best_isa()) == values);
  });
}

TEST(Kernels, BitwiseOpsMatchAScalarReferenceAndHaveAnIdentity) {
  Random random(1);
  const auto check = [&](DType dtype, Combine combine, auto operation) {
    SCOPED_TRACE(cat(name_of(dtype), ", op ", static_cast<int>(combine)));
    Memory expected(kElements * size_of(dtype));
    ops::cpu::fill_identity(dtype, combine, expected.data(), expected.size());
    std::vector<Memory> sources{expected};
    for (int count = 1; count <= 3; ++count) {
      Memory& source = sources.emplace_back(expected.size());
      for (size_t i = 0; i < source.size(); ++i) {
        source[i] = static_cast<std::byte>(random.below(dtype == DType::kBool ? 2 : 256));
        expected[i] = count == 1 ? source[i] : operation(expected[i], source[i]);
      }
      for (const Isa isa : usable_isas())
        EXPECT_TRUE(reduced({dtype, combine}, sources, isa, /*in_place=*/count != 2) == expected) << count;
    }
  };
  for (const DType dtype : {DType::kBool, DType::kInt8, DType::kUInt16, DType::kUInt32, DType::kInt64}) {
    check(dtype, Combine::kBitAnd, std::bit_and());
    check(dtype, Combine::kBitOr, std::bit_or());
    check(dtype, Combine::kBitXor, std::bit_xor());
  }
}

TEST(Kernels, NarrowTypesAccumulateInWiderOnes) {
  expect_reduces_to({.dtype = DType::kFloat16}, {2048, 1, 1}, 2050);
  expect_reduces_to({.dtype = DType::kBFloat16}, {256, 1, 1}, 258);
  expect_reduces_to({.dtype = DType::kFloat16, .divisor = 2}, {60000, 60000}, 60000);
  expect_reduces_to({.dtype = DType::kInt8, .divisor = 3}, {127, 127, 127}, 127);
  expect_reduces_to({.dtype = DType::kInt32, .divisor = 2}, {2e9, 2e9}, 2e9);
}

TEST(Kernels, SumsInTheOrderOfTheSources) {
  expect_reduces_to({}, {1e8, 1, -1e8}, 0);
  expect_reduces_to({}, {1e8, -1e8, 1}, 1);
}

TEST(Kernels, IntegersWrapAround) {
  expect_reduces_to({.dtype = DType::kInt64}, {0x1p62, 0x1p62}, -0x1p63);
  expect_reduces_to({.dtype = DType::kInt16, .combine = Combine::kProduct}, {4096, 4096, 4096}, 0);
}

TEST(Kernels, NotANumberWinsFromEitherSide) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const Combine combine : kCombines) {
      expect_reduces_to({dtype, combine}, {NAN, 1, 2}, NAN);
      expect_reduces_to({dtype, combine}, {1, 2, NAN}, NAN);
    }
  }
}

TEST(Kernels, IgnoreAndKeepTheThreadsFloatMode) {
  const Memory tiny = stored(DType::kFloat32, std::vector<Number>(70, 0x1p-140));
  const Memory twice = stored(DType::kFloat32, std::vector<Number>(70, 0x1p-139));
  const FlushDenormals mode;
  for (const Isa isa : usable_isas()) {
    EXPECT_TRUE(reduced({}, {tiny, tiny}, isa) == twice);
    Memory scaled = tiny;
    ops::cpu::scale(DType::kFloat32, scaled.data(), scaled.data(), scaled.size(), 2.0, isa);
    EXPECT_TRUE(scaled == twice);
  }
  const volatile float denormal = 0x1p-140F;
  const volatile float sum = denormal + denormal;
  EXPECT_EQ(std::bit_cast<uint32_t>(float{sum}), 0U);
}

/// Every finite value, by the format's definition, and the floats on and beside each point of rounding.
template <class Half>
void expect_exact_conversions(int fraction_bits, int bias) {
  const int one = 1 << fraction_bits;
  const int infinity = 0x8000 - one;
  const auto defined = [&](int bits) {
    const int exponent = bits / one;
    return std::ldexp(bits % one + (exponent > 0 ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
  };
  const auto widened = [](int bits) {
    return static_cast<float>(std::bit_cast<Half>(static_cast<uint16_t>(bits)));
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(defined(bits));
    const auto middle = static_cast<float>((defined(bits) + defined(bits + 1)) / 2);
    ASSERT_EQ(widened(bits), value);
    ASSERT_EQ(widened(bits | 0x8000), -value);
    ASSERT_EQ(Half(value).bits, bits);
    ASSERT_EQ(Half(-value).bits, bits | 0x8000);
    ASSERT_EQ(Half(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(Half(middle).bits, bits + bits % 2);
    ASSERT_EQ(Half(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(widened(infinity), INFINITY);
  EXPECT_EQ(Half(INFINITY).bits, infinity);
  EXPECT_EQ(Half(std::numeric_limits<float>::max()).bits, infinity);
  for (int bits = infinity + 1; bits < 0x8000; ++bits) ASSERT_TRUE(std::isnan(widened(bits)));
  for (const uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(static_cast<float>(Half(std::bit_cast<float>(nan)))));
  }
}

TEST(Halves, Float16ConvertsExactly) { expect_exact_conversions<Float16>(10, 15); }
TEST(Halves, BFloat16ConvertsExactly) { expect_exact_conversions<BFloat16>(7, 127); }

TEST(Halves, EveryInstructionSetScalesEveryValueAlike) {
  Memory all;
  for (int bits = 0; bits <= 0xffff; ++bits) push(all, static_cast<uint16_t>(bits));
  for (const Isa isa : usable_isas()) {
    for (const float factor : {0.3F, 1.5F}) {
      std::vector<Float16> out(0x10000);
      ops::cpu::scale(DType::kFloat16, all.data(), reinterpret_cast<std::byte*>(out.data()), all.size(),
                      factor, isa);
      for (int bits = 0; bits <= 0xffff; ++bits) {
        const auto value = static_cast<float>(std::bit_cast<Float16>(static_cast<uint16_t>(bits)));
        ASSERT_EQ(out[bits].bits, Float16(value * factor).bits) << bits;
      }
    }
  }
}

}  // namespace
}  // namespace hvd::test
