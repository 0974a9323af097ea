#include "ops/cuda/convert.h"

#include <algorithm>
#include <optional>

#include "ops/cuda/allocation.h"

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
    const auto length = static_cast<unsigned>(std::min(kLongestSegment, count - done));
    blocks_ += (length + kBlockElements - 1) / kBlockElements;
    segments_.push_back({.from = from + done * size_of(conversion_.from),
                         .to = to + done * size_of(conversion_.to),
                         .count = length,
                         .end_block = blocks_});
  }
}

void ConvertBatch::launch(const SharedGpu& gpu) const {
  if (segments_.empty()) return;
  const size_t narrowest = std::min(size_of(conversion_.from), size_of(conversion_.to));
  ConvertArguments arguments{.conversion = conversion_,
                             .run_length = static_cast<unsigned>(kVectorSize / narrowest),
                             .segment_count = static_cast<unsigned>(segments_.size())};
  std::optional<Allocation> table;
  if (segments_.size() <= ConvertArguments::kCapacity) {
    std::ranges::copy(segments_, arguments.segments);
  } else {
    const ConstBytes bytes = std::as_bytes(std::span(segments_));
    gpu->send(bytes, table.emplace(gpu, bytes.size()).data());
    arguments.table = reinterpret_cast<const Segment*>(table->data());
  }
  gpu->launch(blocks_, arguments);
}

void convert(const SharedGpu& gpu, const Conversion& conversion, const std::byte* from, std::byte* to,
             size_t count) {
  ConvertBatch batch(conversion);
  batch.add(from, to, count);
  batch.launch(gpu);
}

}  // namespace hvd::ops::cuda
