#include "ops/cpu/checksum.h"

#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <string_view>

namespace hvd::ops::cpu {
namespace {

/// One-to-one in each argument, so a change of one word always shows.
uint64_t absorb(uint64_t state, uint64_t word) { return std::rotl((state ^ word) * 0x9e3779b97f4a7c15U, 29); }

}  // namespace

uint64_t checksum(const Tensor& tensor, uint64_t seed) {
  if (!tensor.strides.empty()) {
    const OwnedTensor row_major(tensor.dtype, tensor.shape);
    copy(tensor, row_major.view);
    return checksum(row_major.view, seed);
  }
  std::string_view bytes(reinterpret_cast<const char*>(tensor.data), tensor.size_bytes());
  // Independent lanes keep up with the memory, which one chain of multiplications does not.
  std::array<uint64_t, 8> lanes{1, 2, 3, 4, 5, 6, 7, 8};
  for (; bytes.size() >= sizeof(lanes); bytes.remove_prefix(sizeof(lanes))) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, bytes.data() + lane * sizeof(word), sizeof(word));
      lanes[lane] = absorb(lanes[lane], word);
    }
  }
  for (const uint64_t lane : lanes) seed = absorb(seed, lane);
  return absorb(seed, std::hash<std::string_view>()(bytes));
}

}  // namespace hvd::ops::cpu
