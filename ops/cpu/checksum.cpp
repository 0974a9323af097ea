#include "ops/cpu/checksum.h"

#include <functional>
#include <string_view>

namespace hvd::ops::cpu {

uint64_t checksum(const Tensor& tensor, uint64_t seed) {
  if (!tensor.strides.empty()) {
    const OwnedTensor row_major(tensor.dtype, tensor.shape);
    copy(tensor, row_major.view);
    return checksum(row_major.view, seed);
  }
  const std::string_view bytes(reinterpret_cast<const char*>(tensor.data), tensor.size_bytes());
  return seed * 0x9e3779b97f4a7c15U + std::hash<std::string_view>()(bytes);
}

}  // namespace hvd::ops::cpu
