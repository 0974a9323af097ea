#pragma once

#include "ops/cpu/piece_stream.h"
#include "ops/shm/channel.h"

namespace hvd::ops::shm {

/// The small collectives of a set of more than 8 members. Each member reads and wakes O(log N) others.
///
/// The methods are those of `Backend`. Each returns false, on all members alike, if the call is too large for
/// it: reading every member directly then costs little beside the data, and saves copies.
class TreeCollectives {
 public:
  /// Up to this many members, one step in which each reads all the others is quicker than a tree.
  static constexpr size_t kMostWithoutTree = 8;

  explicit TreeCollectives(Channel& channel) : channel_(channel) {}

  bool allreduce(const PieceStream& stream, const Reduction& reduction);
  bool reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction);
  bool allgather(ConstBytes in, std::span<const Bytes> out);
  bool alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out);
  bool broadcast(const PieceStream& stream, size_t root);

 private:
  size_t largest_reduction() const;
  size_t largest_copy() const;
  /// The root calls `fill(buffer)`, and then every member calls `take(buffer)` with the same `size` bytes.
  template <class Fill, class Take>
  void pass_down(size_t root, size_t size, const Fill& fill, const Take& take);

  Channel& channel_;
  std::vector<size_t> readers_;  // Keeps its memory from call to call.
};

}  // namespace hvd::ops::shm
