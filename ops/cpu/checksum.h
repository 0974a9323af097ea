#pragma once

#include "ops/tensor.h"

namespace hvd::ops::cpu {

/// A checksum of a CPU tensor's bits in row-major order, whatever its layout. It notices accidents, not
/// attacks.
uint64_t checksum(const Tensor& tensor, uint64_t seed = 0);

}  // namespace hvd::ops::cpu
