#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <fpu_control.h>
#endif

namespace hvd::test {

/// While it lives, this thread takes denormal numbers for zero, as after `torch.set_flush_denormal(True)`.
class FlushDenormals {
 public:
  FlushDenormals() { set(usual_ | kFlush); }
  ~FlushDenormals() { set(usual_); }

 private:
#if defined(__x86_64__)
  static constexpr unsigned kFlush = 0x8040;
  static unsigned get() { return _mm_getcsr(); }
  static void set(unsigned mode) { _mm_setcsr(mode); }
#else
  static constexpr unsigned kFlush = 1U << 24;
  static unsigned get() {
    fpu_control_t mode = 0;
    _FPU_GETCW(mode);
    return mode;
  }
  static void set(fpu_control_t mode) { _FPU_SETCW(mode); }
#endif

  unsigned usual_ = get();
};

}  // namespace hvd::test
