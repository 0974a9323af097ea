#include "ops/cuda/convert.h"

#include <algorithm>

namespace hvd::ops::cuda {
namespace {

/// The kernels index a segment with 32 bits.
constexpr size_t kLongestSegment = size_t{1} << 30;

static_assert(scalar_of(DType::kInt64) == Scalar::kInt64 && scalar_of(DType::kFloat64) == Scalar::kFloat64);

}  // namespace

Scalar widest_unit(size_t multiple) {
  for (const Scalar unit : {Scalar::kUInt64, Scalar::kUInt32, Scalar::kUInt16}) {
    if (multiple % size_of(unit) == 0) return unit;
  }
  return Scalar::kUInt8;
}

void ConvertBatch::add(const std::byte* from, std::byte* to, size_t count) {
  for (size_t done = 0; done < count; done += kLongestSegment) {
    segments_.push_back({.from = from + done * size_of(conversion_.from),
                         .to = to + done * size_of(conversion_.to),
                         .count = static_cast<unsigned>(std::min(kLongestSegment, count - done))});
  }
}

void ConvertBatch::launch(const Gpu& gpu) const {
  for (auto next = segments_.begin(); next != segments_.end();) {
    ConvertArguments arguments{.conversion = conversion_};
    unsigned blocks = 0;
    for (; next != segments_.end() && arguments.segment_count < ConvertArguments::kCapacity; ++next) {
      blocks += (next->count + kBlockElements - 1) / kBlockElements;
      arguments.segments[arguments.segment_count++] = {next->from, next->to, next->count, blocks};
    }
    gpu.launch(blocks, arguments);
  }
}

void convert(const Gpu& gpu, const Conversion& conversion, const std::byte* from, std::byte* to,
             size_t count) {
  ConvertBatch batch(conversion);
  batch.add(from, to, count);
  batch.launch(gpu);
}

}  // namespace hvd::ops::cuda
