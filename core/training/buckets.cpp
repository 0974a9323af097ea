#include "core/training/buckets.h"

#include <algorithm>

namespace hvd::core {
namespace {

constexpr size_t kSmallBucket = size_t{1} << 20;
constexpr size_t kLargestBucket = size_t{25} << 20;
constexpr size_t kBucketsInModel = 16;
/// Fewer bytes than this, such as a bias before its matrix, are not worth a bucket of their own.
constexpr size_t kFewBucketBytes = kSmallBucket / 4;

/// The size to aim for, when `before` bytes are in earlier buckets and `left` are not.
size_t wanted_bucket_size(size_t before, size_t left) {
  if (left < 2 * kSmallBucket) return left;
  return std::max(kSmallBucket, std::min({before, left / 2, (before + left) / kBucketsInModel}));
}

}  // namespace

std::vector<std::vector<size_t>> plan_buckets(std::span<const size_t> order, std::span<const size_t> sizes,
                                              size_t limit) {
  limit = std::min(limit, kLargestBucket);
  size_t total = 0;
  for (const size_t parameter : order) total += sizes[parameter];
  std::vector<std::vector<size_t>> buckets;
  size_t before = 0;
  size_t filled = 0;
  size_t wanted = 0;
  for (const size_t parameter : order) {
    const size_t with_it = filled + sizes[parameter];
    if (buckets.empty() || with_it > limit || (with_it > wanted && filled >= kFewBucketBytes)) {
      buckets.emplace_back();
      before += filled;
      filled = 0;
      wanted = wanted_bucket_size(before, total - before);
    }
    buckets.back().push_back(parameter);
    filled += sizes[parameter];
  }
  return buckets;
}

}  // namespace hvd::core
