#pragma once

#include <numeric>

#include "ops/cpu/kernels.h"
#include "ops/cpu/piece_stream.h"

/// MPI sends contiguous blocks of memory. These copy tensors into such blocks, and back.
namespace hvd::ops::mpi {

/// Copies `extent` of the inputs, prescaled.
inline void copy_to_block(const PieceStream& stream, Extent extent, const Reduction& reduction,
                          std::byte* block) {
  stream.for_each(extent, [&](Piece part, size_t at) {
    cpu::scale(reduction.dtype, part.in, block + at, part.size, reduction.prescale);
  });
}

inline void copy_from_block(const std::byte* block, const PieceStream& stream, Extent extent) {
  stream.for_each(extent, [&](Piece part, size_t at) { cpu::copy(block + at, part.out, part.size); });
}

/// The prescaled bytes of `extent` as one block: the tensor's own memory if possible, else a copy in `spare`.
inline const std::byte* input_block(const PieceStream& stream, Extent extent, const Reduction& reduction,
                                    std::byte* spare) {
  const std::byte* block = spare;
  stream.for_each(extent, [&](Piece part, size_t) {
    if (part.size == extent.size && reduction.prescale == 1.0) block = part.in;
  });
  if (block == spare) copy_to_block(stream, extent, reduction, spare);
  return block;
}

/// One block for the result of `extent`: the tensor's own memory if possible, else `spare`.
inline std::byte* output_block(const PieceStream& stream, Extent extent, std::byte* spare) {
  std::byte* block = spare;
  stream.for_each(extent, [&](Piece part, size_t) { block = part.size == extent.size ? part.out : spare; });
  return block;
}

/// The bounds of parts that lie one after the other in a block.
class Layout {
 public:
  Layout() = default;
  template <class SizeOf>
  Layout(size_t parts, const SizeOf& size_of) : bounds_(parts + 1) {
    for (size_t part = 0; part < parts; ++part) bounds_[part + 1] = bounds_[part] + size_of(part);
  }

  Extent operator[](size_t part) const { return range(part, part + 1); }
  /// The parts from `first` up to `end`.
  Extent range(size_t first, size_t end) const { return {bounds_[first], bounds_[end] - bounds_[first]}; }
  size_t size() const { return bounds_.back(); }

 private:
  std::vector<size_t> bounds_;
};

template <class Buffers>
size_t total_size(const Buffers& buffers) {
  return std::transform_reduce(buffers.begin(), buffers.end(), size_t{0}, std::plus(),
                               [](const auto& buffer) { return buffer.size(); });
}

/// The buffers of an allgather or a reducescatter, one for each member, in steps of about `step_size` bytes.
/// A step's block holds the same fraction of each, so the steps are full however uneven the buffers are.
template <class Span>
class Steps {
 public:
  Steps(std::span<const Span> buffers, size_t step_size)
      : buffers_(buffers), count_(Extent{0, total_size(buffers)}.chunk_count(step_size)) {}

  size_t count() const { return count_; }
  /// Enough for any step's block.
  size_t block_size() const {
    size_t size = 0;
    for (const Span buffer : buffers_)
      size += buffer.empty() ? 0 : std::min(buffer.size(), buffer.size() / count_ + kCacheLine);
    return size;
  }

  /// What `step` has of a buffer, which need not be one of the given ones.
  template <class Buffer>
  Buffer part(Buffer buffer, size_t step) const {
    const auto start_of = [&](size_t index) {
      return index == count_ ? buffer.size() : buffer.size() * index / count_ / kCacheLine * kCacheLine;
    };
    return buffer.subspan(start_of(step), start_of(step + 1) - start_of(step));
  }

  Layout layout(size_t step) const {
    return {buffers_.size(), [&](size_t member) { return part(buffers_[member], step).size(); }};
  }

  /// Copies a step's parts into `block`, prescaled.
  void pack(size_t step, const Reduction& reduction, std::byte* block) const {
    for (const Span buffer : buffers_) {
      const Span from = part(buffer, step);
      cpu::scale(reduction.dtype, from.data(), block, from.size(), reduction.prescale);
      block += from.size();
    }
  }

  void unpack(size_t step, const std::byte* block) const {
    for (const Span buffer : buffers_) {
      const Span to = part(buffer, step);
      cpu::copy(block, to.data(), to.size());
      block += to.size();
    }
  }

 private:
  static constexpr size_t kCacheLine = 64;

  std::span<const Span> buffers_;
  size_t count_;
};

}  // namespace hvd::ops::mpi
