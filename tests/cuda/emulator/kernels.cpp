// The device kernels' own source, compiled for the host.

#include <bit>
#include <cstring>
#include <span>
#include <vector>

#include "ops/cpu/half.h"
#include "ops/dtype.h"
#include "tests/cuda/emulator/device.h"

// NOLINTBEGIN(readability-identifier-naming): what the device compiler would provide.
#define __device__
#define __global__ inline
#define __grid_constant__

namespace {

struct Index {
  unsigned x = 0;
};
thread_local Index blockIdx;
thread_local Index threadIdx;
thread_local Index gridDim;

float __uint_as_float(unsigned word) { return std::bit_cast<float>(word); }
unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
float widen_half(unsigned short bits) {
  return static_cast<float>(std::bit_cast<hvd::ops::cpu::Float16>(bits));
}
unsigned short round_to_half(float value) { return hvd::ops::cpu::Float16(value).bits; }
void assume_global(const void* /*address*/) {}

}  // namespace
// NOLINTEND(readability-identifier-naming)

#include "ops/cuda/kernels.cu"

namespace hvd::emulator {
namespace {

using namespace ops::cuda;

/// A GPU faults on an address that is not aligned to its type.
std::byte* resolve_elements(const void* address, size_t count, Scalar type) {
  const size_t size = size_of(static_cast<ops::DType>(type));
  require(reinterpret_cast<uintptr_t>(address) % size == 0, "a kernel's accesses are aligned");
  return resolve(address, count * size);
}

void resolve_all(ConvertArguments& arguments) {
  Segment* segments = arguments.segments;
  if (arguments.table != nullptr) {
    thread_local std::vector<Segment> table;
    const auto* given =
        reinterpret_cast<const Segment*>(resolve(arguments.table, arguments.segment_count * sizeof(Segment)));
    table.assign(given, given + arguments.segment_count);
    arguments.table = segments = table.data();
  }
  for (Segment& segment : std::span(segments, arguments.segment_count)) {
    segment.from = resolve_elements(segment.from, segment.count, arguments.conversion.from);
    segment.to = resolve_elements(segment.to, segment.count, arguments.conversion.to);
  }
}

void resolve_all(CopyArguments& arguments) {
  size_t from_extent = 1;
  size_t to_extent = 1;
  for (unsigned i = 0; i < arguments.axis_count; ++i) {
    from_extent += (arguments.axes[i].size - 1) * arguments.axes[i].from_step;
    to_extent += (arguments.axes[i].size - 1) * arguments.axes[i].to_step;
  }
  arguments.from = resolve_elements(arguments.from, from_extent, arguments.unit);
  arguments.to = resolve_elements(arguments.to, to_extent, arguments.unit);
}

void resolve_all(FillArguments& arguments) {
  arguments.to = resolve_elements(arguments.to, arguments.count, Scalar::kUInt64);
}

/// Inlining spares each thread a copy of the arguments.
template <class Arguments, void (*kKernel)(Arguments)>
[[gnu::flatten]] void run(const Arguments& arguments, unsigned blocks, unsigned threads) {
  gridDim.x = blocks;
  // Backwards, because a GPU promises no order.
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    for (threadIdx.x = threads; threadIdx.x-- > 0;) kKernel(arguments);
  }
}

template <class Arguments, void (*kKernel)(Arguments)>
void launch(CUstream_st& stream, unsigned blocks, unsigned threads, const void* arguments) {
  trace(stream.gpu, "kernel");
  stream.enqueue([blocks, threads, copy = *static_cast<const Arguments*>(arguments)]() mutable {
    resolve_all(copy);
    run<Arguments, kKernel>(copy, blocks, threads);
  });
}

}  // namespace

Kernel find_kernel(const std::string& name) {
  if (name == "hvd_convert_integers") return launch<ConvertArguments, hvd_convert_integers>;
  if (name == "hvd_convert_floats") return launch<ConvertArguments, hvd_convert_floats>;
  if (name == "hvd_convert_doubles") return launch<ConvertArguments, hvd_convert_doubles>;
  if (name == "hvd_copy_strided") return launch<CopyArguments, hvd_copy_strided>;
  return name == "hvd_fill" ? launch<FillArguments, hvd_fill> : nullptr;
}

}  // namespace hvd::emulator
