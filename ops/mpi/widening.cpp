#include "ops/mpi/widening.h"

#include "ops/base/buffer.h"
#include "ops/cpu/tree_reduction.h"
#include "ops/mpi/blocks.h"

namespace hvd::ops::mpi {
namespace {

/// How much is widened at a time, which bounds the memory.
constexpr size_t kWidenedStep = size_t{2} << 20;

}  // namespace

void allreduce_widened(Backend& backend, std::span<const Piece> pieces, const Reduction& reduction) {
  const PieceStream stream(pieces);
  const cpu::TreeReduction partials(reduction);
  const Buffer narrow(std::min(stream.whole().size, kWidenedStep));
  const Buffer wide(partials.partial_size(narrow.size()));
  for (size_t step = 0; step < stream.whole().chunk_count(kWidenedStep); ++step) {
    const Extent extent = stream.whole().chunk(step, kWidenedStep);
    partials.widen(input_block(stream, extent, reduction, narrow.data()), wide.data(), extent.size);
    backend.allreduce(std::array{Piece{wide.data(), wide.data(), partials.partial_size(extent.size)}},
                      partials.step());
    stream.for_each(extent, [&](Piece part, size_t at) {
      partials.finish(wide.data() + partials.partial_size(at), part.out, part.size);
    });
  }
}

void reducescatter_widened(Backend& backend, std::span<const ConstBytes> in, Bytes out,
                           const Reduction& reduction) {
  const Steps steps(in, kWidenedStep);
  const cpu::TreeReduction partials(reduction);
  const Buffer narrow(steps.block_size());
  const Buffer wide(partials.partial_size(narrow.size()));
  const Buffer own(partials.partial_size(std::min(out.size(), narrow.size())));
  std::vector<ConstBytes> parts(in.size());
  for (size_t step = 0; step < steps.count(); ++step) {
    const Layout layout = steps.layout(step);
    steps.pack(step, reduction, narrow.data());
    partials.widen(narrow.data(), wide.data(), layout.size());
    for (size_t member = 0; member < in.size(); ++member) {
      parts[member] = {wide.data() + partials.partial_size(layout[member].offset),
                       partials.partial_size(layout[member].size)};
    }
    const Bytes result = steps.part(out, step);
    backend.reducescatter(parts, {own.data(), partials.partial_size(result.size())}, partials.step());
    partials.finish(own.data(), result.data(), result.size());
  }
}

}  // namespace hvd::ops::mpi
