#include "ops/cpu/zero_blocks.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

// The short form holds the blocks that are not zero, then the bytes after the last whole block, and then one
// bit for each block, which is set if it was kept.
namespace hvd::ops::cpu {
namespace {

constexpr size_t kZeroBlockBytes = 256;

bool is_zero_block(const std::byte* block) {
  static constexpr std::array<std::byte, kZeroBlockBytes> kZeros{};
  // The first word settles it for dense data.
  uint64_t first = 0;
  std::memcpy(&first, block, sizeof(first));
  return first == 0 && std::memcmp(block, kZeros.data(), kZeros.size()) == 0;
}

constexpr size_t bitmap_bytes(size_t blocks) { return (blocks + 7) / 8; }
constexpr std::byte bitmap_bit(size_t block) { return std::byte{1} << (block % 8); }

/// Whether more than an eighth of the blocks are zero. Fewer would not repay the two copies.
bool has_many_zero_blocks(const std::byte* data, size_t blocks) {
  size_t zeros = 0;
  for (size_t block = 0; block < blocks && zeros <= blocks / 8; ++block) {
    if (is_zero_block(data + block * kZeroBlockBytes)) ++zeros;
  }
  return zeros > blocks / 8;
}

}  // namespace

ConstBytes drop_zero_blocks(ConstBytes data, std::byte* spare) {
  const size_t blocks = data.size() / kZeroBlockBytes;
  if (!has_many_zero_blocks(data.data(), blocks)) return data;
  std::vector<std::byte> kept(bitmap_bytes(blocks));
  std::byte* end = spare;
  for (size_t block = 0; block < blocks; ++block) {
    const std::byte* from = data.data() + block * kZeroBlockBytes;
    if (is_zero_block(from)) continue;
    end = std::copy_n(from, kZeroBlockBytes, end);
    kept[block / 8] |= bitmap_bit(block);
  }
  end = std::ranges::copy(data.subspan(blocks * kZeroBlockBytes), end).out;
  // A caller that changes its tensor during the call must not make this write past `spare`.
  if (static_cast<size_t>(end - spare) + kept.size() >= data.size()) return data;
  return {spare, std::ranges::copy(kept, end).out};
}

void restore_zero_blocks(Bytes data, size_t length) {
  if (length == data.size()) return;
  const size_t blocks = data.size() / kZeroBlockBytes;
  const size_t tail = data.size() % kZeroBlockBytes;
  const std::byte* from = data.data() + length - bitmap_bytes(blocks);
  const std::vector<std::byte> kept(from, from + bitmap_bytes(blocks));
  // Everything moves toward the end, so going backward overwrites nothing that has yet to move.
  from -= tail;
  std::memmove(data.data() + blocks * kZeroBlockBytes, from, tail);
  for (size_t block = blocks; block-- > 0;) {
    std::byte* to = data.data() + block * kZeroBlockBytes;
    if ((kept[block / 8] & bitmap_bit(block)) == std::byte{0}) {
      std::memset(to, 0, kZeroBlockBytes);
    } else {
      from -= kZeroBlockBytes;
      std::memmove(to, from, kZeroBlockBytes);
    }
  }
}

}  // namespace hvd::ops::cpu
