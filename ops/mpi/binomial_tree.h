#pragma once

#include "ops/mpi/blocks.h"
#include "ops/mpi/pipeline.h"

namespace hvd::ops::mpi {

/// A gather or a scatter along a binomial tree, in which a member deals with at most log2(N) others. Each
/// byte still passes the root's link once. Only the root and a part's own member know its size, so the sizes
/// go first.
class BinomialTree {
 public:
  /// `ranks` must outlive this object. A branch holds consecutive ones, so those of a host should be
  /// adjacent.
  BinomialTree(Context& context, std::span<const int> ranks, size_t root);

  /// `out` has a part for each member, and is used only by the root.
  void gather(ConstBytes in, std::span<const Bytes> out) const;
  /// Likewise for `in`.
  void scatter(std::span<const ConstBytes> in, Bytes out) const;

 private:
  /// The sizes of the parts of this member's branch, its own first.
  using Sizes = std::vector<size_t>;

  /// The branch's parts travel in steps, each of which has a chunk of every part in one block. `fill` and
  /// `drain` get a step, its layout and its block, before the block is sent and after it has arrived.
  template <class Fill, class Drain>
  void run(const Sizes& sizes, bool goes_up, const Fill& fill, const Drain& drain) const;
  /// The member that is `offset` places after this one.
  size_t member_at(size_t offset) const { return (self_ + offset) % ranks_.size(); }

  Context& context_;
  std::span<const int> ranks_;
  size_t self_;
  /// How many places before this member its parent is; 0 on the root.
  size_t to_parent_;
  /// How many members its branch has.
  size_t branch_;
  size_t chunk_size_;
};

}  // namespace hvd::ops::mpi
