#pragma once

#include <cstddef>

/// Copies in host memory. `in` and `out` are the same or do not overlap.
namespace hvd::ops::cpu {

/// A result of this size would not stay in the cache anyway.
inline constexpr size_t kSmallestStreamed = size_t{8} << 20;

/// Use this for tensors in place of memcpy, whose `rep movsb` takes five times as long on AMD's processors if
/// the two lie at nearly the same place in their pages, as malloc's blocks and ours do.
void copy(const std::byte* in, std::byte* out, size_t size);

/// As `copy`, with non-temporal stores. They do not read `out` first, and do not leave it in the cache.
void copy_streaming(const std::byte* in, std::byte* out, size_t size);

}  // namespace hvd::ops::cpu
