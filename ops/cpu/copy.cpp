#include "ops/cpu/copy.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace hvd::ops::cpu {

#if defined(__x86_64__)

namespace {

constexpr size_t kCacheLine = 64;
/// Below this, memcpy does not use `rep movsb`.
constexpr size_t kSmallestStringCopy = 2048;

size_t to_next_line(const std::byte* address) { return -reinterpret_cast<uintptr_t>(address) % kCacheLine; }

[[gnu::target("avx2")]] void copy_line(const std::byte* in, std::byte* out) {
  const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in));
  const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in) + 1);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), low);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out) + 1, high);
}

/// All loads come first: one that follows a store to the same place in another page has to wait for it.
void stream_line(const std::byte* in, std::byte* out) {
  const auto* from = reinterpret_cast<const __m128i*>(in);
  auto* to = reinterpret_cast<__m128i*>(out);
  const __m128i first = _mm_loadu_si128(from);
  const __m128i second = _mm_loadu_si128(from + 1);
  const __m128i third = _mm_loadu_si128(from + 2);
  const __m128i fourth = _mm_loadu_si128(from + 3);
  _mm_stream_si128(to, first);
  _mm_stream_si128(to + 1, second);
  _mm_stream_si128(to + 2, third);
  _mm_stream_si128(to + 3, fourth);
}

/// One side is usually in another core's cache, so both are fetched well ahead.
[[gnu::target("avx2,prfchw")]] void copy_in_vectors(const std::byte* in, std::byte* out, size_t size) {
  constexpr size_t kAhead = 2048;
  copy_line(in, out);
  size_t done = to_next_line(out);
  for (; done + kAhead < size; done += kCacheLine) {
    __builtin_prefetch(in + done + kAhead / 2);
    __builtin_prefetch(out + done + kAhead, /*rw=*/1);
    copy_line(in + done, out + done);
  }
  for (; done + kCacheLine < size; done += kCacheLine) copy_line(in + done, out + done);
  copy_line(in + size - kCacheLine, out + size - kCacheLine);
}

}  // namespace

void copy(const std::byte* in, std::byte* out, size_t size) {
  if (in == out || size == 0) return;
  if (size >= kSmallestStreamed) return copy_streaming(in, out, size);
  if (size >= kSmallestStringCopy && __builtin_cpu_supports("avx2")) return copy_in_vectors(in, out, size);
  std::memcpy(out, in, size);
}

void copy_streaming(const std::byte* in, std::byte* out, size_t size) {
  if (in == out) return;
  // Only whole cache lines gain from it.
  size_t done = std::min(size, to_next_line(out));
  copy(in, out, done);
  for (const size_t end = size - (size - done) % kCacheLine; done < end; done += kCacheLine)
    stream_line(in + done, out + done);
  _mm_sfence();  // Atomics do not order these stores.
  copy(in + done, out + done, size - done);
}

#else

void copy(const std::byte* in, std::byte* out, size_t size) {
  if (in != out && size > 0) std::memcpy(out, in, size);
}

void copy_streaming(const std::byte* in, std::byte* out, size_t size) { copy(in, out, size); }

#endif

}  // namespace hvd::ops::cpu
