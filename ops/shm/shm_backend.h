#pragma once

#include "ops/backend.h"
#include "ops/cpu/piece_stream.h"
#include "ops/shm/channel.h"
#include "ops/shm/tree_collectives.h"

namespace hvd::ops::shm {

/// Collectives between ranks of one host. Data passes through staging chunks that stay in the cache, so
/// main memory sees each tensor read once and written once. Sums run in rank order, and above 8 members in
/// the order of `cpu::TreeReduction`, so their bits depend on neither timing nor fusion.
class ShmBackend final : public Backend {
 public:
  /// `members` are two or more ranks of the host, this one among them.
  ShmBackend(LocalPeers& host, const RankSet& members, int id);

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override;
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override;
  void allgather(ConstBytes in, std::span<const Bytes> out) override;
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override;
  void broadcast(std::span<const Piece> pieces, int root) override;

 private:
  void allreduce_whole(const PieceStream& stream, const Reduction& reduction);
  void allreduce_pair(const PieceStream& stream, const Reduction& reduction);
  void allreduce_in_shares(const PieceStream& stream, const Reduction& reduction);
  void reducescatter_pair(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction);
  /// For two members. The peer's `out` gets `sent`, and this member's gets `kept`.
  void copy_pair(ConstBytes sent, ConstBytes kept, std::span<const Bytes> out);
  /// For two members. Gives the peer `sent`, prescaled, and calls `take(buffer, extent)` for each block of
  /// the `received` bytes that come back. While it would otherwise wait, it calls `keep(extent)` for the
  /// `kept` bytes that stay with this member.
  template <class Take, class Keep>
  void exchange(ConstBytes sent, const Reduction& reduction, size_t received, const Take& take, size_t kept,
                const Keep& keep);
  /// The two ways to `exchange`: for much data in both directions, and for the rest.
  template <class Take, class Keep>
  void swap(ConstBytes sent, const Reduction& reduction, size_t received, const Take& take, size_t kept,
            const Keep& keep);
  template <class Take, class Keep>
  void pass(ConstBytes sent, const Reduction& reduction, size_t received, const Take& take, size_t kept,
            const Keep& keep);

  /// Publishes the prescaled `chunk` of the stream to all.
  void stage(size_t step, const PieceStream& stream, Extent chunk, const Reduction& reduction);
  /// Publishes one part for each peer: the `step`th chunk of `in[peer]`, prescaled.
  void stage_parts(size_t step, std::span<const ConstBytes> in, const Reduction& reduction);
  /// Calls `use` while `sources_` holds every member's buffer of this step.
  template <class Use>
  void with_sources(size_t step, const Use& use);
  void reduce_sources(const Reduction& reduction, size_t offset, Bytes out);
  void unstage(const std::byte* buffer, const PieceStream& stream, Extent chunk);
  /// Calls `work(block)` for blocks of `extent` that fit the first-level cache, on all workers.
  template <class Work>
  void in_blocks(Extent extent, const Work& work);

  Channel channel_;
  std::optional<TreeCollectives> tree_;
  cpu::Workers& workers_;
  size_t chunk_size_;  // What a step carries to all members.
  size_t part_size_;   // What a step carries to each member, where each gets something else.
  std::vector<const std::byte*> sources_;
};

}  // namespace hvd::ops::shm
