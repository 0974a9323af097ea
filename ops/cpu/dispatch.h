#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "ops/cpu/half.h"
#include "ops/cpu/kernels.h"

/// `run<Kernel>(isa, ...)` calls a copy of a kernel's plain loops that is compiled for that instruction set.
///
/// A framework can switch denormal numbers off for one thread. The result must not depend on which thread
/// reduces, so `run` sets the default floating-point mode while the kernel runs.
namespace hvd::ops::cpu {

struct PortableHalves {
  static void widen(const Float16* in, float* out, size_t count) {
    for (size_t i = 0; i < count; ++i) out[i] = static_cast<float>(in[i]);
  }
  static void narrow(const float* in, Float16* out, size_t count) {
    for (size_t i = 0; i < count; ++i) out[i] = Float16(in[i]);
  }
};

#if defined(__x86_64__)

struct F16cHalves {
  [[gnu::target("avx2,f16c")]] static void widen(const Float16* in, float* out, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
      _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i))));
    }
    PortableHalves::widen(in + i, out + i, count - i);
  }
  [[gnu::target("avx2,f16c")]] static void narrow(const float* in, Float16* out, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), halves);
    }
    PortableHalves::narrow(in + i, out + i, count - i);
  }
};

template <class Kernel, class... Args>
[[gnu::target("avx2,f16c"), gnu::flatten]] void run_avx2(const Args&... args) {
  Kernel::template run<F16cHalves>(args...);
}

template <class Kernel, class... Args>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c"), gnu::flatten]] void run_avx512(
    const Args&... args) {
  Kernel::template run<F16cHalves>(args...);
}

class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (is_special()) _mm_setcsr(saved_ & ~kModeBits);
  }
  ~DefaultFloatMode() {
    if (is_special()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kModeBits = _MM_FLUSH_ZERO_MASK | _MM_DENORMALS_ZERO_MASK | _MM_ROUND_MASK;
  bool is_special() const { return (saved_ & kModeBits) != 0; }
  unsigned saved_ = _mm_getcsr();
};

template <class Kernel, class... Args>
void run(Isa isa, const Args&... args) {
  const DefaultFloatMode mode;
  switch (isa) {
    case Isa::kAvx512: return run_avx512<Kernel>(args...);
    case Isa::kAvx2: return run_avx2<Kernel>(args...);
    case Isa::kPortable: return Kernel::template run<PortableHalves>(args...);
  }
}

#elif defined(__aarch64__)

struct NeonHalves {
  static void widen(const Float16* in, float* out, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
      vst1q_f32(out + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&in[i].bits))));
    }
    PortableHalves::widen(in + i, out + i, count - i);
  }
  static void narrow(const float* in, Float16* out, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
      vst1_u16(&out[i].bits, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(in + i))));
    }
    PortableHalves::narrow(in + i, out + i, count - i);
  }
};

/// Every bit of the control register, FPCR, is zero in the default mode.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    if (saved_ != 0) set(0);
  }
  ~DefaultFloatMode() {
    if (saved_ != 0) set(saved_);
  }

 private:
  /// The clobber keeps the kernel's loads and stores, and so its arithmetic, between the two calls.
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
  uint64_t saved_ = 0;
};

/// Every aarch64 processor has NEON, so there is one copy.
template <class Kernel, class... Args>
void run(Isa /*isa*/, const Args&... args) {
  const DefaultFloatMode mode;
  Kernel::template run<NeonHalves>(args...);
}

#else

template <class Kernel, class... Args>
void run(Isa /*isa*/, const Args&... args) {
  Kernel::template run<PortableHalves>(args...);
}

#endif

}  // namespace hvd::ops::cpu
