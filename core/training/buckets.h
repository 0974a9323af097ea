#pragma once

#include <span>
#include <vector>

namespace hvd::core {

/// Groups parameters of the given sizes into buckets of at most `capacity` bytes; a larger one is alone.
/// Buckets run from the last parameter to the first, which is roughly how backward produces gradients.
inline std::vector<std::vector<size_t>> plan_buckets(std::span<const size_t> sizes, size_t capacity) {
  std::vector<std::vector<size_t>> buckets;
  size_t filled = 0;
  for (size_t parameter = sizes.size(); parameter-- > 0;) {
    if (buckets.empty() || filled + sizes[parameter] > capacity) {
      buckets.emplace_back();
      filled = 0;
    }
    buckets.back().push_back(parameter);
    filled += sizes[parameter];
  }
  return buckets;
}

}  // namespace hvd::core
