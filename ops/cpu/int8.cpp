#include "ops/cpu/int8.h"

#include <cmath>

#include "ops/cpu/dispatch.h"
#include "ops/cpu/loops.h"

namespace hvd::ops::cpu {
namespace {

template <class T>
struct alignas(64) BlockOf : std::array<T, kInt8Block> {};

constexpr float kLevels = 127;
constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();
/// Below this, the inverse of a block's scale would overflow, so the block counts as zero.
constexpr int32_t kTinyBits = std::bit_cast<int32_t>(0x1p-118F);
constexpr int32_t kInfinityBits = std::bit_cast<int32_t>(std::numeric_limits<float>::infinity());

/// The bits of the largest magnitude. They order as the numbers do, with NaN highest, and their loop
/// vectorises.
int32_t largest_bits(const float* values, size_t count) {
  int32_t largest = 0;
  for (size_t i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & 0x7fffffff);
  return largest;
}

std::byte* write_scale(float scale, std::byte* out) {
  std::memcpy(out, &scale, sizeof(scale));
  return out + sizeof(scale);
}

struct EncodedBlock {
  /// Moves `encoded` past the block.
  EncodedBlock(const std::byte*& encoded, size_t count) {
    std::memcpy(&scale, encoded, sizeof(scale));
    levels = reinterpret_cast<const int8_t*>(encoded + sizeof(scale));
    encoded += sizeof(scale) + (has_levels() ? count : 0);
  }

  bool has_levels() const { return scale > 0; }

  float scale = 0;
  const int8_t* levels;
};

void add_block(const EncodedBlock& block, float* __restrict values, size_t count) {
  if (std::isnan(block.scale)) values[0] = kNotANumber;
  if (!block.has_levels()) return;
  for (size_t i = 0; i < count; ++i) values[i] += static_cast<float>(block.levels[i]) * block.scale;
}

std::byte* encode_block(float* __restrict values, size_t count, float* __restrict residual, std::byte* out) {
  int32_t largest = largest_bits(values, count);
  // The residual waits for the block's next gradient, so that the unused rows of an embedding stay zero.
  if (largest < kTinyBits) return write_scale(0, out);
  // A residual that exceeds the gradient is left from a spike or a larger loss scale, and would drown it.
  if (residual != nullptr && largest_bits(residual, count) <= largest) {
    for (size_t i = 0; i < count; ++i) values[i] += residual[i];
    largest = std::max(largest_bits(values, count), kTinyBits);
  }
  if (largest >= kInfinityBits) {
    if (residual != nullptr) std::fill_n(residual, count, 0.0F);
    return write_scale(kNotANumber, out);
  }
  const float scale = std::bit_cast<float>(largest) / kLevels;
  const float inverse = kLevels / std::bit_cast<float>(largest);
  // Floats next to this one are 1 apart, so an addition rounds to nearest even and leaves the integer in the
  // low bits.
  constexpr float kRounder = 0x1.8p23F;
  out = write_scale(scale, out);
  BlockOf<float> unused;
  float* __restrict errors = residual != nullptr ? residual : unused.data();
  auto* __restrict levels = reinterpret_cast<uint8_t*>(out);
  for (size_t i = 0; i < count; ++i) {
    const float shifted = values[i] * inverse + kRounder;
    levels[i] = static_cast<uint8_t>(std::bit_cast<uint32_t>(shifted));
    errors[i] = values[i] - (shifted - kRounder) * scale;
  }
  return out + count;
}

template <class T>
void prefetch(const T* values, size_t count) {
  for (size_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(values + i, /*rw=*/0, /*locality=*/2);
}

template <class T>
struct EncodeInt8 {
  template <class Halves>
  static void run(const Int8Source& source, std::span<const std::byte*> addends, std::byte** out) {
    BlockOf<float> values;
    for (size_t start = 0; start < source.count; start += kInt8Block) {
      const size_t count = std::min(kInt8Block, source.count - start);
      if (source.ahead != 0) {
        prefetch(reinterpret_cast<const T*>(source.data) + source.ahead + start, count);
        if (source.residual != nullptr) prefetch(source.residual + source.ahead + start, count);
      }
      const float* wide =
          loops::widen<Halves>(reinterpret_cast<const T*>(source.data) + start, values.data(), count);
      loops::multiply(wide, values.data(), count, source.factor);
      for (const std::byte*& addend : addends) add_block({addend, count}, values.data(), count);
      *out = encode_block(values.data(), count,
                          source.residual != nullptr ? source.residual + start : nullptr, *out);
    }
  }
};

template <class T>
struct DecodeInt8 {
  template <class Halves>
  static void run(const std::byte** encoded, std::byte* out, size_t total, bool* is_finite) {
    BlockOf<float> spare;
    for (size_t start = 0; start < total; start += kInt8Block) {
      const size_t count = std::min(kInt8Block, total - start);
      const EncodedBlock block(*encoded, count);
      T* result = reinterpret_cast<T*>(out) + start;
      float* __restrict values = std::is_same_v<T, float> ? reinterpret_cast<float*>(result) : spare.data();
      if (block.has_levels()) {
        for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(block.levels[i]) * block.scale;
      } else {
        std::fill_n(values, count, block.scale);
      }
      if constexpr (!std::is_same_v<T, float>) loops::narrow<Halves>(values, result, count);
      if (!std::isfinite(static_cast<float>(static_cast<T>(block.scale * kLevels)))) *is_finite = false;
    }
  }
};

template <template <class> class Kernel, class... Args>
void run_on_floats(Isa isa, DType dtype, const Args&... args) {
  switch (dtype) {
    case DType::kFloat16: return run<Kernel<Float16>>(isa, args...);
    case DType::kBFloat16: return run<Kernel<BFloat16>>(isa, args...);
    case DType::kFloat32: return run<Kernel<float>>(isa, args...);
    default: return run<Kernel<double>>(isa, args...);
  }
}

}  // namespace

std::byte* encode_int8(const Int8Source& source, std::span<const std::byte*> addends, std::byte* out,
                       Isa isa) {
  run_on_floats<EncodeInt8>(isa, source.dtype, source, addends, &out);
  return out;
}

bool decode_int8(const std::byte*& encoded, DType dtype, std::byte* out, size_t count, Isa isa) {
  bool is_finite = true;
  run_on_floats<DecodeInt8>(isa, dtype, &encoded, out, count, &is_finite);
  return is_finite;
}

}  // namespace hvd::ops::cpu
