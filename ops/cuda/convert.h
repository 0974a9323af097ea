#pragma once

#include <vector>

#include "ops/cuda/gpu.h"

namespace hvd::ops::cuda {

/// The type of a dtype's elements or, if it is complex, of their parts.
constexpr Scalar scalar_of(DType dtype) { return static_cast<Scalar>(real_part(dtype)); }
constexpr size_t size_of(Scalar scalar) { return size_of(static_cast<DType>(scalar)); }

/// The widest unsigned type whose size divides `multiple`. Moved as such, any bits stay as they are.
Scalar widest_unit(size_t multiple);

constexpr bool is_plain_copy(const Conversion& conversion) {
  return conversion.from == conversion.to && conversion.divisor == 1.0 && conversion.factor == 1.0;
}

/// Runs of device memory that one kernel converts together.
class ConvertBatch {
 public:
  explicit ConvertBatch(const Conversion& conversion) : conversion_(conversion) {}

  /// `from` and `to` are the same memory or do not overlap.
  void add(const std::byte* from, std::byte* to, size_t count);
  /// One launch, however many the runs are.
  void launch(const SharedGpu& gpu) const;

 private:
  Conversion conversion_;
  std::vector<Segment> segments_;
  unsigned blocks_ = 0;
};

/// A batch of one run.
void convert(const SharedGpu& gpu, const Conversion& conversion, const std::byte* from, std::byte* to,
             size_t count);

}  // namespace hvd::ops::cuda
