#pragma once

#include <bit>
#include <cstdint>

namespace hvd::ops::cpu {

/// Conversions round to nearest even and keep infinities and NaNs, as the hardware's do.
struct BFloat16 {
  BFloat16() = default;

  explicit BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffffU) > 0x7f800000U;
    bits = static_cast<uint16_t>((is_nan ? word | 0x400000U : word + 0x7fffU + ((word >> 16) & 1)) >> 16);
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct Float16 {
  Float16() = default;

  explicit Float16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffffU;
    uint32_t rounded = 0x7c00U;
    if (magnitude > 0x7f800000U) {
      rounded = 0x7e00U | ((magnitude >> 13) & 0x1ffU);
    } else if (magnitude < kSmallestNormal) {
      // Floats next to 0.5 are 2^-24 apart, like subnormal halves, so the addition does the rounding.
      rounded = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU;
    } else if (magnitude < std::bit_cast<uint32_t>(65536.0F)) {
      rounded = (magnitude - kBiasGap + 0xfffU + ((magnitude >> 13) & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(rounded | ((word >> 16) & 0x8000U));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fffU;
    uint32_t word = (magnitude << 13) + kBiasGap;
    if (magnitude >= 0x7c00U) word |= 0x7f800000U;
    if (magnitude < 0x400U) word = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>(word | ((bits & 0x8000U) << 16));
  }

  static constexpr uint32_t kBiasGap = (127U - 15U) << 23;
  static constexpr uint32_t kSmallestNormal = kBiasGap + (1U << 23);

  uint16_t bits;
};

}  // namespace hvd::ops::cpu
