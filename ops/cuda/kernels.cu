// The device kernels. They ship as kernels.ptx: run `make ptx` after a change here or in the header.
// The tests compile this file for the host too, where threads run one after another, so none may wait for
// another.

#include "ops/cuda/kernel_arguments.h"

namespace hvd::ops::cuda {
namespace {

using Signed = long long;
using Unsigned = unsigned long long;

#ifdef __CUDA_ARCH__
__device__ float widen_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ unsigned short round_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

/// The compiler cannot tell for an address that it has read from memory.
__device__ void assume_global(const void* address) { __builtin_assume(__isGlobal(address)); }
#endif

/// How each type is held in memory, and turned into the type that arithmetic uses.
template <class T>
struct Plain {
  using Stored = T;
  __device__ static T read(T stored) { return stored; }
  template <class Value>
  __device__ static T write(Value value) {
    return static_cast<T>(value);
  }
};

struct Boolean {
  using Stored = unsigned char;
  __device__ static Signed read(Stored stored) { return stored != 0 ? 1 : 0; }
  __device__ static Stored write(Signed value) { return value != 0 ? 1 : 0; }
};

struct Half {
  using Stored = unsigned short;
  __device__ static float read(Stored stored) { return widen_half(stored); }
  __device__ static Stored write(float value) { return round_to_half(value); }
};

/// Converted by hand, because the hardware can only from sm_80 on.
struct Brain {
  using Stored = unsigned short;
  __device__ static float read(Stored stored) { return __uint_as_float(static_cast<unsigned>(stored) << 16); }
  __device__ static Stored write(float value) {
    const unsigned word = __float_as_uint(value);
    return static_cast<Stored>((value != value ? word | 0x400000U : word + 0x7fffU + (word >> 16 & 1)) >> 16);
  }
};

struct Integers {
  using Value = Signed;

  template <class Visit>
  __device__ static void with_format(Scalar type, Visit visit) {
    switch (type) {
      case Scalar::kBool: return visit(Boolean());
      case Scalar::kUInt8: return visit(Plain<unsigned char>());
      case Scalar::kUInt16: return visit(Plain<unsigned short>());
      case Scalar::kUInt32: return visit(Plain<unsigned>());
      case Scalar::kInt8: return visit(Plain<signed char>());
      case Scalar::kInt16: return visit(Plain<short>());
      case Scalar::kInt32: return visit(Plain<int>());
      default: return visit(Plain<Signed>());
    }
  }

  /// As on the CPU, integers are multiplied in float64, cut toward zero and saturate at 64 bits.
  __device__ static Signed scale(Signed value, const Conversion& how) {
    if (how.from == Scalar::kUInt64)
      return static_cast<Signed>(scale_unsigned(static_cast<Unsigned>(value), how));
    if (how.divisor != 1.0) value /= static_cast<Signed>(how.divisor);
    if (how.factor == 1.0) return value;
    constexpr Signed kHighest = 0x7fffffffffffffffLL;
    const double product = static_cast<double>(value) * how.factor;
    value = product >= 0x1p63 ? kHighest : product > -0x1p63 ? static_cast<Signed>(product) : -kHighest - 1;
    return how.from == Scalar::kBool ? Boolean::write(value) : value;
  }

  __device__ static Unsigned scale_unsigned(Unsigned value, const Conversion& how) {
    if (how.divisor != 1.0) value /= static_cast<Unsigned>(how.divisor);
    if (how.factor == 1.0) return value;
    const double product = static_cast<double>(value) * how.factor;
    return product >= 0x1p64 ? ~0ULL : product > 0 ? static_cast<Unsigned>(product) : 0;
  }
};

template <class Real>
struct Floats {
  using Value = Real;

  template <class Visit>
  __device__ static void with_format(Scalar type, Visit visit) {
    switch (type) {
      case Scalar::kFloat16: return visit(Half());
      case Scalar::kBFloat16: return visit(Brain());
      default: return visit(Plain<Real>());
    }
  }

  __device__ static Real scale(Real value, const Conversion& how) {
    if (how.divisor != 1.0) value /= static_cast<Real>(how.divisor);
    return value * static_cast<Real>(how.factor);
  }
};

__device__ Segment segment_at(const ConvertArguments& arguments, unsigned index) {
  if (arguments.table != nullptr) return arguments.table[index];
  return arguments.segments[index];
}

__device__ unsigned segment_of_block(const ConvertArguments& arguments) {
  unsigned low = 0;
  for (unsigned high = arguments.segment_count - 1; low < high;) {
    const unsigned middle = (low + high) / 2;
    if (blockIdx.x < segment_at(arguments, middle).end_block) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

/// The compiler moves this with one instruction, which it would not do for an array of narrow elements.
struct alignas(kVectorSize) Vector {
  unsigned words[kVectorSize / sizeof(unsigned)];
};

/// Which elements of a segment a thread converts. Neighbouring threads take neighbouring runs, so that a
/// warp's accesses fall together.
struct Share {
  unsigned first;
  unsigned run_length;  ///< A power of two.
  unsigned end;

  __device__ unsigned position_of(unsigned k) const {
    const unsigned within_run = k & (run_length - 1);
    return first + (k - within_run) * kBlockThreads + within_run;
  }

  /// Runs start at multiples of a vector's length, so they are as aligned as their segment is.
  __device__ bool has_vector(const void* start, unsigned position, unsigned length) const {
    return reinterpret_cast<Unsigned>(start) % kVectorSize == 0 && position + length <= end;
  }
};

template <class Format, class Value>
__device__ void load(const void* start, const Share& share, Value (&values)[kElementsPerThread]) {
  using Stored = typename Format::Stored;
  constexpr unsigned kLength = kVectorSize / sizeof(Stored);
  const auto* from = static_cast<const Stored*>(start);
#pragma unroll
  for (unsigned k = 0; k < kElementsPerThread; k += kLength) {
    const unsigned at = share.position_of(k);
    Stored stored[kLength] = {};
    if (share.has_vector(start, at, kLength)) {
      const Vector vector = *reinterpret_cast<const Vector*>(from + at);
      memcpy(stored, &vector, kVectorSize);
    } else {
#pragma unroll
      for (unsigned i = 0; i < kLength; ++i) {
        if (at + i < share.end) stored[i] = from[at + i];
      }
    }
#pragma unroll
    for (unsigned i = 0; i < kLength; ++i) values[k + i] = Format::read(stored[i]);  // NOLINT(*-char-misuse)
  }
}

template <class Format, class Value>
__device__ void store(void* start, const Share& share, const Value (&values)[kElementsPerThread]) {
  using Stored = typename Format::Stored;
  constexpr unsigned kLength = kVectorSize / sizeof(Stored);
  auto* to = static_cast<Stored*>(start);
#pragma unroll
  for (unsigned k = 0; k < kElementsPerThread; k += kLength) {
    const unsigned at = share.position_of(k);
    Stored stored[kLength];
#pragma unroll
    for (unsigned i = 0; i < kLength; ++i) stored[i] = Format::write(values[k + i]);
    if (share.has_vector(start, at, kLength)) {
      Vector vector;
      memcpy(&vector, stored, kVectorSize);
      *reinterpret_cast<Vector*>(to + at) = vector;
    } else {
#pragma unroll
      for (unsigned i = 0; i < kLength; ++i) {
        if (at + i < share.end) to[at + i] = stored[i];
      }
    }
  }
}

/// A thread loads all its elements before it stores any, which keeps enough reads in flight.
template <class Family>
__device__ void convert(const ConvertArguments& arguments) {
  const Conversion how = arguments.conversion;
  const unsigned index = segment_of_block(arguments);
  const Segment segment = segment_at(arguments, index);
  const unsigned first_block = index == 0 ? 0 : segment_at(arguments, index - 1).end_block;
  const unsigned first = (blockIdx.x - first_block) * kBlockElements + threadIdx.x * arguments.run_length;
  if (first >= segment.count) return;
  assume_global(segment.from);
  assume_global(segment.to);
  const Share share{first, arguments.run_length, segment.count};

  typename Family::Value values[kElementsPerThread];
  Family::with_format(how.from, [&](auto format) { load<decltype(format)>(segment.from, share, values); });
  if (how.divisor != 1.0 || how.factor != 1.0) {
#pragma unroll
    for (auto& value : values) value = Family::scale(value, how);
  }
  Family::with_format(how.to, [&](auto format) { store<decltype(format)>(segment.to, share, values); });
}

__device__ Signed first_index() { return static_cast<Signed>(blockIdx.x) * kBlockThreads + threadIdx.x; }
__device__ Signed index_step() { return static_cast<Signed>(gridDim.x) * kBlockThreads; }

}  // namespace

// __grid_constant__ lets a thread refer to the arguments without making its own copy of all 4 KiB.

extern "C" __global__ void hvd_convert_integers(const __grid_constant__ ConvertArguments arguments) {
  convert<Integers>(arguments);
}

extern "C" __global__ void hvd_convert_floats(const __grid_constant__ ConvertArguments arguments) {
  convert<Floats<float>>(arguments);
}

extern "C" __global__ void hvd_convert_doubles(const __grid_constant__ ConvertArguments arguments) {
  convert<Floats<double>>(arguments);
}

extern "C" __global__ void hvd_copy_strided(const __grid_constant__ CopyArguments arguments) {
  for (Signed index = first_index(); index < arguments.count; index += index_step()) {
    Signed from = 0;
    Signed to = 0;
    Signed rest = index;
#pragma unroll 1
    for (unsigned k = 0; k < arguments.axis_count; ++k) {
      const CopyArguments::Axis axis = arguments.axes[k];
      from += rest % axis.size * axis.from_step;
      to += rest % axis.size * axis.to_step;
      rest /= axis.size;
    }
    Integers::with_format(arguments.unit, [&](auto format) {
      using Unit = typename decltype(format)::Stored;
      static_cast<Unit*>(arguments.to)[to] = static_cast<const Unit*>(arguments.from)[from];
    });
  }
}

extern "C" __global__ void hvd_fill(const __grid_constant__ FillArguments arguments) {
  for (Signed index = first_index(); index < arguments.count; index += index_step()) {
    static_cast<Unsigned*>(arguments.to)[index] = arguments.pattern[index % 2];
  }
}

}  // namespace hvd::ops::cuda
