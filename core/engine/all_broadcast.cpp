#include "core/engine/all_broadcast.h"

#include <algorithm>

#include "ops/base/buffer.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/piece_stream.h"

namespace hvd::core {
namespace {

/// The least that a member sends in one allgather. It shrinks as they grow, to bound the staging memory.
size_t shortest_round(size_t members) {
  return std::clamp((size_t{4} << 20) / members / 64 * 64, size_t{16} << 10, size_t{512} << 10);
}

/// The bytes from `offset` to the nearest end of a piece in any stream. Zero if all streams have ended.
size_t to_next_boundary(std::span<const std::vector<size_t>> ends, size_t offset) {
  size_t nearest = 0;
  for (const std::vector<size_t>& of_member : ends) {
    const auto end = std::ranges::upper_bound(of_member, offset);
    if (end != of_member.end() && (nearest == 0 || *end - offset < nearest)) nearest = *end - offset;
  }
  return nearest;
}

}  // namespace

/// Each round is an allgather of the same extent of every member's stream. An extent that is longer than the
/// shortest lies within one piece on all members, so only the shortest ever need staging.
void broadcast_from_all(std::span<const std::vector<ops::Piece>> pieces, size_t self, ops::Backend& backend) {
  const size_t members = pieces.size();
  const std::vector<ops::PieceStream> streams(pieces.begin(), pieces.end());
  std::vector<std::vector<size_t>> ends(members);
  for (size_t member = 0; member < members; ++member) {
    size_t end = 0;
    for (const ops::Piece& piece : pieces[member]) ends[member].push_back(end += piece.size);
  }
  for (const ops::Piece& piece : pieces[self]) ops::cpu::copy(piece.in, piece.out, piece.size);

  const size_t shortest = shortest_round(members);
  const ops::Buffer staging(shortest * members);
  std::vector<ops::Bytes> blocks(members);
  for (ops::Extent round; (round.size = to_next_boundary(ends, round.offset)) > 0;
       round.offset = round.end()) {
    round.size = std::max(round.size, shortest);
    const auto for_each_part = [&](size_t member, const auto& visit) {
      streams[member].for_each(streams[member].whole().within(round), visit);
    };
    for (size_t member = 0; member < members; ++member) {
      ops::Bytes& block = blocks[member];
      block = {staging.data() + member * shortest, streams[member].whole().within(round).size};
      for_each_part(member, [&](ops::Piece part, size_t) {
        if (part.size == block.size()) block = {part.out, part.size};
      });
    }
    // A copy onto itself costs nothing, so these loops skip a block that is a piece's own memory.
    for_each_part(self, [&](ops::Piece part, size_t at) {
      ops::cpu::copy(part.out, blocks[self].data() + at, part.size);
    });
    backend.allgather(blocks[self], blocks);
    for (size_t member = 0; member < members; ++member) {
      if (member == self) continue;
      for_each_part(member, [&](ops::Piece part, size_t at) {
        ops::cpu::copy(blocks[member].data() + at, part.out, part.size);
      });
    }
  }
}

}  // namespace hvd::core
