#include "ops/cpu/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "ops/cpu/dispatch.h"
#include "ops/cpu/loops.h"

namespace hvd::ops::cpu {
namespace {

#if defined(__x86_64__)

Isa detect_isa() {
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  return __builtin_cpu_supports("avx2") ? Isa::kAvx2 : Isa::kPortable;
}

#else

Isa detect_isa() { return Isa::kPortable; }

#endif

/// Calls `visit` with a value of the C++ type that stores `dtype`, or each part of a complex one.
template <class Visit>
void with_type(DType dtype, Visit visit) {
  switch (real_part(dtype)) {
    case DType::kBool: return visit(loops::Boolean{});
    case DType::kUInt8: return visit(uint8_t{});
    case DType::kUInt16: return visit(uint16_t{});
    case DType::kUInt32: return visit(uint32_t{});
    case DType::kUInt64: return visit(uint64_t{});
    case DType::kInt8: return visit(int8_t{});
    case DType::kInt16: return visit(int16_t{});
    case DType::kInt32: return visit(int32_t{});
    case DType::kInt64: return visit(int64_t{});
    case DType::kFloat16: return visit(Float16{});
    case DType::kBFloat16: return visit(BFloat16{});
    case DType::kFloat32: return visit(float{});
    default: return visit(double{});
  }
}

template <class T>
T identity(Combine combine) {
  using A = loops::Accumulator<T>;
  if (combine == Combine::kBitAnd) return static_cast<T>(static_cast<A>(-1));  // Every bit, or true.
  if (combine == Combine::kSum || is_bitwise(combine)) return static_cast<T>(A{0});
  if (combine == Combine::kProduct) return static_cast<T>(A{1});
  const bool highest = combine == Combine::kMin;
  if constexpr (std::is_floating_point_v<A>) {
    return static_cast<T>((highest ? 1 : -1) * std::numeric_limits<A>::infinity());
  } else if constexpr (std::is_integral_v<T>) {
    return highest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
  } else {
    return T(highest ? 1 : 0);
  }
}

}  // namespace

Isa best_isa() {
  static const Isa kBest = detect_isa();
  return kBest;
}

void reduce(const Reduction& reduction, std::span<const std::byte* const> sources, size_t offset,
            std::byte* out, size_t size, Isa isa) {
  if (is_bitwise(reduction.combine)) {
    run<loops::ReduceBits>(isa, reduction.combine, sources, offset, out, size);
    return scale(reduction.dtype, out, out, size, reduction.postscale, isa);
  }
  with_type(reduction.dtype,
            [&]<class T>(T) { run<loops::Reduce<T>>(isa, reduction, sources, offset, out, size); });
}

void scale(DType dtype, const std::byte* in, std::byte* out, size_t size, double factor, Isa isa) {
  if (factor == 1.0) return copy(in, out, size);
  with_type(dtype, [&]<class T>(T) { run<loops::Scale<T>>(isa, in, out, size, factor); });
}

void widen(DType dtype, const std::byte* in, std::byte* out, size_t size) {
  with_type(dtype, [&]<class T>(T) { run<loops::Widen<T>>(best_isa(), in, out, size); });
}

void narrow(DType dtype, const std::byte* in, std::byte* out, size_t size) {
  with_type(dtype, [&]<class T>(T) { run<loops::Narrow<T>>(best_isa(), in, out, size); });
}

void fill_identity(DType dtype, Combine combine, std::byte* out, size_t size) {
  with_type(dtype, [&]<class T>(T) {
    auto* values = reinterpret_cast<T*>(out);
    const size_t count = size / sizeof(T);
    std::fill_n(values, count, identity<T>(combine));
    for (size_t i = 1; is_complex(dtype) && i < count; i += 2) values[i] = identity<T>(Combine::kSum);
  });
}

}  // namespace hvd::ops::cpu
