#pragma once

#include <cstring>
#include <span>

#include "ops/cpu/copy.h"
#include "ops/reduction.h"

/// Element-wise work on host memory. Sizes are in bytes. Every instruction set gives the same bits.
namespace hvd::ops::cpu {

/// `kPortable` is what the compiler targets by default: SSE2 on x86-64, and NEON on aarch64.
enum class Isa : uint8_t { kPortable, kAvx2, kAvx512 };

/// The widest instruction set of this processor.
Isa best_isa();

/// Combines `size` bytes from `offset` of two or more sources, in their order, then divides and
/// postscales. The sources are prescaled already. `out` may be the very range read from one of them.
void reduce(const Reduction& reduction, std::span<const std::byte* const> sources, size_t offset,
            std::byte* out, size_t size, Isa isa = best_isa());

/// `in` and `out` are the same or do not overlap.
void scale(DType dtype, const std::byte* in, std::byte* out, size_t size, double factor,
           Isa isa = best_isa());

/// Convert between `size` bytes of `dtype` and the wider type in which `reduce` accumulates it: float32 for
/// 16-bit floats, int64 for 32-bit integers, and int32 for smaller ones. They serve no other dtype.
void widen(DType dtype, const std::byte* in, std::byte* out, size_t size);
void narrow(DType dtype, const std::byte* in, std::byte* out, size_t size);

/// Fills `out` with the value that leaves a reduction unchanged.
void fill_identity(DType dtype, Combine combine, std::byte* out, size_t size);

}  // namespace hvd::ops::cpu
