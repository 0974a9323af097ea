#pragma once

#include "ops/dtype.h"

namespace hvd::ops {

/// The bitwise ones are for integers and bools.
enum class Combine : uint8_t { kSum, kMin, kMax, kProduct, kBitAnd, kBitOr, kBitXor };

constexpr bool is_bitwise(Combine combine) { return combine >= Combine::kBitAnd; }

/// The dtype in which real floats travel. Only a GPU's backend casts to 16 bits; on the CPU, the adapter
/// does. For int8, see Backend::allreduce_int8.
enum class Compression : uint8_t { kNone, kFloat16, kBFloat16, kInt8 };

/// out = combine(round(in * prescale) of each rank) / divisor * postscale, rounded once at the end.
///
/// 16-bit floats accumulate in float32, and a sum of integers does not wrap before it is divided or scaled.
/// Integers are scaled in float64 and cut toward zero. Only `prescale` may differ between ranks.
struct Reduction {
  DType dtype = DType::kFloat32;
  Combine combine = Combine::kSum;
  double prescale = 1.0;
  int divisor = 1;
  double postscale = 1.0;
  Compression compression = Compression::kNone;
};

/// Whether it is a sum of 64-bit integers that is divided or scaled, and so may fit only in the end.
constexpr bool needs_128_bits(const Reduction& reduction) {
  return (reduction.dtype == DType::kInt64 || reduction.dtype == DType::kUInt64) &&
         reduction.combine == Combine::kSum && (reduction.divisor != 1 || reduction.postscale != 1.0);
}

/// Whether partial results may be stored in the dtype itself, and combined later, with no loss to speak of.
constexpr bool can_reduce_in_stages(const Reduction& reduction) {
  if (reduction.combine == Combine::kMin || reduction.combine == Combine::kMax) return true;
  if (is_bitwise(reduction.combine)) return true;
  const size_t size = size_of(real_part(reduction.dtype));
  if (!is_integer(reduction.dtype)) return size > 2;
  if (size == 8) return !needs_128_bits(reduction);
  return reduction.divisor == 1 && reduction.postscale == 1.0;
}

/// Whether partial results in the dtype itself could overflow although the result does not.
constexpr bool may_overflow_in_stages(const Reduction& reduction) {
  const bool shrinks = reduction.divisor > 1 || (reduction.postscale > -1.0 && reduction.postscale < 1.0);
  return real_part(reduction.dtype) == DType::kFloat16 && reduction.combine == Combine::kSum && shrinks;
}

}  // namespace hvd::ops
