#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace hvd::ops {

/// A range of bytes.
struct Extent {
  size_t offset = 0;
  size_t size = 0;

  size_t end() const { return offset + size; }

  /// These bytes of a block.
  template <class Byte>
  std::span<Byte> of(Byte* block) const {
    return {block + offset, size};
  }

  /// What this range has of `part`, whose offset counts from this range's start.
  Extent within(Extent part) const {
    const size_t start = std::min(size, part.offset);
    return {offset + start, std::min(part.size, size - start)};
  }

  /// The `index`th stretch of `length` bytes; short or empty at the end.
  Extent chunk(size_t index, size_t length) const { return within({index * length, length}); }

  /// The `index`th of `parts` near-equal shares. They split no element and no cache line.
  Extent share(size_t index, size_t parts) const { return chunk(index, share_length(parts)); }
  size_t share_length(size_t parts) const { return (size + parts * 64 - 1) / (parts * 64) * 64; }

  size_t chunk_count(size_t length) const { return (size + length - 1) / length; }
};

template <class Buffers>
Extent longest(const Buffers& buffers) {
  return {0, std::ranges::max(buffers, {}, [](const auto& buffer) { return buffer.size(); }).size()};
}

template <class Buffers>
bool are_even(const Buffers& buffers) {
  return std::ranges::all_of(buffers, [&](const auto& buffer) { return buffer.size() == buffers[0].size(); });
}

template <class Buffer>
Buffer chunk_of(Buffer buffer, size_t index, size_t length) {
  const Extent chunk = Extent{0, buffer.size()}.chunk(index, length);
  return buffer.subspan(chunk.offset, chunk.size);
}

/// Pieces seen as one run of bytes, which is what fuses them: no copy joins them beforehand.
class PieceStream {
 public:
  explicit PieceStream(std::span<const Piece> pieces) : pieces_(pieces) {
    if (pieces.size() > 1) ends_.reserve(pieces.size());
    for (const Piece& piece : pieces) {
      size_ += piece.size;
      if (pieces.size() > 1) ends_.push_back(size_);
    }
  }

  Extent whole() const { return {0, size_}; }

  /// Calls `visit(part, at)` for each part of a piece within `extent`; `at` counts from its start.
  template <class Visit>
  void for_each(Extent extent, Visit visit) const {
    auto index = static_cast<size_t>(std::ranges::upper_bound(ends_, extent.offset) - ends_.begin());
    size_t skip = extent.offset - (index == 0 ? 0 : ends_[index - 1]);
    for (size_t at = 0; at < extent.size; ++index, skip = 0) {
      const Piece& piece = pieces_[index];
      const size_t size = std::min(piece.size - skip, extent.size - at);
      if (size > 0) visit(Piece{piece.in + skip, piece.out + skip, size}, at);
      at += size;
    }
  }

  std::vector<Piece> slice(Extent extent) const {
    std::vector<Piece> parts;
    for_each(extent, [&](Piece part, size_t) { parts.push_back(part); });
    return parts;
  }

  /// A slice that works in place on the outputs.
  std::vector<Piece> results(Extent extent) const {
    std::vector<Piece> parts = slice(extent);
    for (Piece& part : parts) part.in = part.out;
    return parts;
  }

 private:
  std::span<const Piece> pieces_;
  std::vector<size_t> ends_;  // Left empty for a single piece, which spares small calls an allocation.
  size_t size_ = 0;
};

}  // namespace hvd::ops
