#pragma once

#include "ops/tensor.h"

/// A lossless form for bytes that are largely zero, as an embedding's gradient is. A block counts as zero
/// only if all its bits are, so -0.0 survives.
namespace hvd::ops::cpu {

/// `data` without its zero blocks, written to `spare`, which has room for all of `data`. If that would save
/// little, it returns `data` itself. So a result is in the short form exactly if it is shorter than `data`.
ConstBytes drop_zero_blocks(ConstBytes data, std::byte* spare);

/// Undoes that in place. The first `length` bytes of `data` hold the result of `drop_zero_blocks`.
void restore_zero_blocks(Bytes data, size_t length);

}  // namespace hvd::ops::cpu
