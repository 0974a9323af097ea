#pragma once

#include "ops/cpu/kernels.h"

/// Floats as int8, with a scale for each block. Every instruction set gives the same bits.
///
/// A block is its float32 scale and then a byte for each element. A block of zeros has the scale 0 and no
/// bytes. One with an infinity or a NaN has the scale NaN and no bytes, and becomes all NaN.
namespace hvd::ops::cpu {

inline constexpr size_t kInt8Block = 256;

/// The most bytes that `count` elements take.
constexpr size_t int8_size(size_t count) {
  return count + (count + kInt8Block - 1) / kInt8Block * sizeof(float);
}

/// Elements of a real floating-point dtype. They start at a block's boundary.
struct Int8Source {
  DType dtype = DType::kFloat32;
  const std::byte* data = nullptr;
  size_t count = 0;
  float factor = 1;
  /// Null, or a value for each element. It is added before rounding, and replaced by the rounding error.
  float* residual = nullptr;
  /// How many elements further on a later call will start, or 0. Those are fetched meanwhile.
  size_t ahead = 0;
};

/// Encodes `source` times its factor, plus the encoded `addends`, each of which is moved past what was read.
/// Returns the end of what it has written to `out`.
std::byte* encode_int8(const Int8Source& source, std::span<const std::byte*> addends, std::byte* out,
                       Isa isa = best_isa());

/// Decodes `count` elements, and moves `encoded` past them. Returns whether all are finite.
bool decode_int8(const std::byte*& encoded, DType dtype, std::byte* out, size_t count, Isa isa = best_isa());

}  // namespace hvd::ops::cpu
