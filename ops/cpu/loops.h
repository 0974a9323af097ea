#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <limits>
#include <span>
#include <type_traits>

#include "ops/cpu/half.h"
#include "ops/reduction.h"

/// The kernels as plain loops. kernels.cpp inlines them into one function for each instruction set, and the
/// compiler vectorises each copy. `Halves` converts rows of float16, which compilers cannot vectorise.
namespace hvd::ops::cpu::loops {

/// A byte that holds 0 or 1.
struct Boolean {
  Boolean() = default;
  explicit Boolean(int32_t number) : value(number != 0 ? 1 : 0) {}
  explicit operator int32_t() const { return value != 0 ? 1 : 0; }

  uint8_t value;
};

template <class T>
constexpr auto accumulator_for() {
  if constexpr (std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>) {
    return float{};
  } else if constexpr (sizeof(T) <= 2) {
    return int32_t{};
  } else if constexpr (std::is_integral_v<T> && sizeof(T) == 4) {
    return int64_t{};
  } else {
    return T{};
  }
}

template <class T>
using Accumulator = decltype(accumulator_for<T>());

/// Elements worked on at a time: few enough to stay in the L1 cache between passes.
inline constexpr size_t kTile = 512;

template <class A>
struct alignas(64) Tile : std::array<A, kTile> {};

/// Integers wrap around, which only unsigned arithmetic is allowed to do.
template <class A>
constexpr auto wrapping(A value) {
  if constexpr (std::is_integral_v<A>) {
    return static_cast<std::make_unsigned_t<decltype(+value)>>(+value);
  } else {
    return value;
  }
}

/// `count` elements as accumulators: `in` itself if it has that type, else a copy in `tile`.
template <class Halves, class T, class A>
const A* widen(const T* in, A* tile, size_t count) {
  if constexpr (std::is_same_v<T, A>) {
    return in;
  } else if constexpr (std::is_same_v<T, Float16>) {
    Halves::widen(in, tile, count);
    return tile;
  } else {
    for (size_t i = 0; i < count; ++i) tile[i] = static_cast<A>(in[i]);  // NOLINT(*-signed-char-misuse)
    return tile;
  }
}

template <class Halves, class T, class A>
void narrow(const A* in, T* out, size_t count) {
  if constexpr (std::is_same_v<T, Float16>) {
    Halves::narrow(in, out, count);
  } else {
    for (size_t i = 0; i < count; ++i) out[i] = static_cast<T>(in[i]);
  }
}

template <class A>
void combine(Combine how, const A* a, const A* b, A* out, size_t count) {
  const auto apply = [&](auto operation) {
    for (size_t i = 0; i < count; ++i) out[i] = static_cast<A>(operation(a[i], b[i]));
  };
  // x != x finds a NaN, which wins as it does in torch.
  switch (how) {
    case Combine::kSum: return apply([](A x, A y) { return wrapping(x) + wrapping(y); });
    case Combine::kProduct: return apply([](A x, A y) { return wrapping(x) * wrapping(y); });
    case Combine::kMin: return apply([](A x, A y) { return x < y || x != x ? x : y; });
    case Combine::kMax: return apply([](A x, A y) { return x > y || x != x ? x : y; });
    default: return;  // `ReduceBits` has the bitwise ops.
  }
}

template <class A>
void multiply_complex(const A* a, const A* b, A* out, size_t count) {
  // Compilers fuse a vectorised complex product even when told not to contract, which changes its bits.
  for (size_t i = 0; i < count; i += 2) {
    const volatile A real_real = a[i] * b[i];
    const volatile A imaginary_imaginary = a[i + 1] * b[i + 1];
    const volatile A real_imaginary = a[i] * b[i + 1];
    const volatile A imaginary_real = a[i + 1] * b[i];
    out[i] = real_real - imaginary_imaginary;
    out[i + 1] = real_imaginary + imaginary_real;
  }
}

/// Cuts toward zero. Out of range, where a plain cast is undefined, it saturates.
template <class A>
A truncate(double value) {
  using Limits = std::numeric_limits<A>;
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return value > static_cast<double>(Limits::min()) ? static_cast<A>(value) : Limits::min();
}

template <class A>
void multiply(const A* in, A* out, size_t count, double factor) {
  if constexpr (std::is_integral_v<A>) {
    for (size_t i = 0; i < count; ++i) out[i] = truncate<A>(static_cast<double>(in[i]) * factor);
  } else {
    const auto rounded = static_cast<A>(factor);
    for (size_t i = 0; i < count; ++i) out[i] = in[i] * rounded;
  }
}

/// The last source of a float sum, with its scaling in the same pass. This is the training hot path.
template <class A>
void add_and_scale(const A* a, const A* b, A* out, size_t count, const Reduction& reduction) {
  const auto divisor = static_cast<A>(reduction.divisor);
  const auto factor = static_cast<A>(reduction.postscale);
  if (std::has_single_bit(static_cast<unsigned>(reduction.divisor))) {
    const A exact = factor / divisor;
    for (size_t i = 0; i < count; ++i) out[i] = (a[i] + b[i]) * exact;
  } else {
    for (size_t i = 0; i < count; ++i) out[i] = (a[i] + b[i]) / divisor * factor;
  }
}

/// Vector units cannot divide integers. A double gives the exact quotient of any sum of 32-bit integers, and
/// `sum_in_128_bits` has the wider ones.
template <class A>
void divide(A* values, size_t count, int divisor) {
  using Real = std::conditional_t<std::is_integral_v<A>, double, A>;
  for (size_t i = 0; i < count; ++i)
    values[i] = static_cast<A>(static_cast<Real>(values[i]) / static_cast<Real>(divisor));
}

template <class A>
void accumulate(const A* a, const A* b, A* out, size_t count, const Reduction& reduction, bool last) {
  if constexpr (std::is_floating_point_v<A>) {
    if (last && reduction.combine == Combine::kSum) return add_and_scale(a, b, out, count, reduction);
    if (is_complex(reduction.dtype) && reduction.combine == Combine::kProduct) {
      multiply_complex(a, b, out, count);
    } else {
      combine(reduction.combine, a, b, out, count);
    }
  } else {
    combine(reduction.combine, a, b, out, count);
  }
  if (last && reduction.divisor != 1) divide(out, count, reduction.divisor);
  if (last && reduction.postscale != 1.0) multiply(out, out, count, reduction.postscale);
}

template <class T>
T scale_128_bits(__int128_t total, const Reduction& reduction) {
  // Most sums fit, and a 128-bit division is several times slower.
  const auto narrowed = static_cast<T>(total);
  total = narrowed == total ? narrowed / static_cast<T>(reduction.divisor) : total / reduction.divisor;
  return reduction.postscale == 1.0 ? static_cast<T>(total)
                                    : truncate<T>(static_cast<double>(total) * reduction.postscale);
}

/// The reduction for which `needs_128_bits` holds.
template <class T>
void sum_in_128_bits(const Reduction& reduction, std::span<const std::byte* const> sources, size_t offset,
                     T* out, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    __int128_t total = 0;
    for (const std::byte* source : sources) total += reinterpret_cast<const T*>(source + offset)[i];
    out[i] = scale_128_bits<T>(total, reduction);
  }
}

template <class T>
struct Reduce {
  template <class Halves>
  static void run(const Reduction& reduction, std::span<const std::byte* const> sources, size_t offset,
                  std::byte* out, size_t size) {
    const size_t count = size / sizeof(T);
    if constexpr (std::is_integral_v<T> && sizeof(T) == 8) {
      if (needs_128_bits(reduction)) {
        return sum_in_128_bits(reduction, sources, offset, reinterpret_cast<T*>(out), count);
      }
    } else if constexpr (std::is_integral_v<T>) {
      // With nothing to divide or scale, a wider type would wrap around to the same bits.
      if (reduction.divisor == 1 && reduction.postscale == 1.0)
        return run_in<Halves, T>(reduction, sources, offset, out, count);
    }
    run_in<Halves, Accumulator<T>>(reduction, sources, offset, out, count);
  }

  template <class Halves, class A>
  static void run_in(const Reduction& reduction, std::span<const std::byte* const> sources, size_t offset,
                     std::byte* out, size_t count) {
    constexpr bool kNative = std::is_same_v<T, A>;
    Tile<A> total;
    Tile<A> operand;
    const size_t stride = kNative && sources.size() == 2 ? count : kTile;  // One pass needs no tile.
    for (size_t start = 0; start < count; start += stride) {
      const size_t length = std::min(stride, count - start);
      const auto source = [&](size_t s) { return reinterpret_cast<const T*>(sources[s] + offset) + start; };
      T* result = reinterpret_cast<T*>(out) + start;
      const A* so_far = widen<Halves>(source(0), total.data(), length);
      for (size_t s = 1; s < sources.size(); ++s) {
        const bool last = s + 1 == sources.size();
        A* target = kNative && last ? reinterpret_cast<A*>(result) : total.data();
        accumulate(so_far, widen<Halves>(source(s), operand.data(), length), target, length, reduction, last);
        so_far = target;
      }
      if constexpr (!kNative) narrow<Halves>(so_far, result, length);
    }
  }
};

/// A bitwise op treats every byte alike, so this one kernel serves all dtypes. It does not scale.
struct ReduceBits {
  template <class Halves>
  static void run(Combine how, std::span<const std::byte* const> sources, size_t offset, std::byte* out,
                  size_t size) {
    if (how == Combine::kBitAnd) return fold(std::bit_and(), sources, offset, out, size);
    if (how == Combine::kBitOr) return fold(std::bit_or(), sources, offset, out, size);
    fold(std::bit_xor(), sources, offset, out, size);
  }

  template <class Operation>
  static void fold(Operation operation, std::span<const std::byte* const> sources, size_t offset,
                   std::byte* out, size_t size) {
    Tile<std::byte> total;
    const size_t stride = sources.size() == 2 ? size : kTile;  // One pass needs no tile.
    for (size_t start = 0; start < size; start += stride) {
      const size_t length = std::min(stride, size - start);
      const std::byte* so_far = sources[0] + offset + start;
      for (size_t s = 1; s < sources.size(); ++s) {
        const std::byte* operand = sources[s] + offset + start;
        std::byte* target = s + 1 == sources.size() ? out + start : total.data();
        for (size_t i = 0; i < length; ++i) target[i] = operation(so_far[i], operand[i]);
        so_far = target;
      }
    }
  }
};

template <class T>
struct Scale {
  template <class Halves>
  static void run(const std::byte* in, std::byte* out, size_t size, double factor) {
    const auto* from = reinterpret_cast<const T*>(in);
    auto* to = reinterpret_cast<T*>(out);
    const size_t count = size / sizeof(T);
    if constexpr (std::is_same_v<T, Accumulator<T>>) {
      multiply(from, to, count, factor);
    } else {
      Tile<Accumulator<T>> tile;
      for (size_t start = 0; start < count; start += kTile) {
        const size_t length = std::min(kTile, count - start);
        multiply(widen<Halves>(from + start, tile.data(), length), tile.data(), length, factor);
        narrow<Halves>(tile.data(), to + start, length);
      }
    }
  }
};

template <class T>
struct Widen {
  template <class Halves>
  static void run(const std::byte* in, std::byte* out, size_t size) {
    widen<Halves>(reinterpret_cast<const T*>(in), reinterpret_cast<Accumulator<T>*>(out), size / sizeof(T));
  }
};

template <class T>
struct Narrow {
  template <class Halves>
  static void run(const std::byte* in, std::byte* out, size_t size) {
    narrow<Halves>(reinterpret_cast<const Accumulator<T>*>(in), reinterpret_cast<T*>(out), size / sizeof(T));
  }
};

}  // namespace hvd::ops::cpu::loops
