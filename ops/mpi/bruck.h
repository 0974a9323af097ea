#pragma once

#include <bit>

#include "ops/mpi/blocks.h"
#include "ops/mpi/pipeline.h"

namespace hvd::ops::mpi {

/// The rounds of Bruck's allgather, and of the reduce-scatter that is the same run backward.
///
/// The members form a circle, and each owns one part of the data. In each round a member deals with the two
/// members at one distance, which is a power of two. So every part travels along a binomial tree whose root
/// is its owner, and a member sends N - 1 parts in all, for any number N of members.
class BruckRounds {
 public:
  /// How many segments may begin after one that is under way.
  static constexpr size_t kDepth = 3;

  /// `count` parts go to the member `to`, and as many come from the member `from`. They are consecutive on
  /// the circle, from `first_sent` and `first_received` on.
  struct Round {
    bool reduces;
    size_t distance;
    size_t count;
    size_t to;
    size_t from;
    size_t first_sent;
    size_t first_received;
  };

  BruckRounds(size_t members, size_t self, bool reduces, bool gathers) {
    const auto add = [&](bool is_reduction, size_t distance) {
      const size_t ahead = (self + distance) % members;
      const size_t behind = (self + members - distance) % members;
      const size_t count = std::min(distance, members - distance);
      rounds_.push_back(is_reduction ? Round{true, distance, count, ahead, behind, ahead, self}
                                     : Round{false, distance, count, behind, ahead, self, ahead});
    };
    for (size_t distance = std::bit_floor(members - 1); reduces && distance > 0; distance /= 2)
      add(true, distance);
    for (size_t distance = 1; gathers && distance < members; distance *= 2) add(false, distance);
  }

  /// Takes `count` segments through the rounds. Several are under way, so that one's messages travel while
  /// another's are added. `take` follows `post` once the round's messages have arrived.
  template <class Begin, class Post, class Take, class Finish>
  void run(Window& window, size_t count, const Begin& begin, const Post& post, const Take& take,
           const Finish& finish) const {
    const size_t stride = rounds_.size() / (kDepth + 1) + 1;
    for (size_t step = 0, oldest = 0; oldest < count; ++step) {
      for (size_t index = oldest; index < count && index * stride <= step; ++index) {
        const size_t round = step - index * stride;
        Segment& segment = window.settled(index);
        round == 0 ? begin(index, segment) : take(index, segment, rounds_[round - 1]);
        round < rounds_.size() ? post(index, segment, rounds_[round]) : finish(oldest++, segment);
      }
    }
  }

 private:
  std::vector<Round> rounds_;
};

/// Collectives in which a member exchanges data with at most 2 log2(N) others. Partial results travel in the
/// tensor's dtype, so the caller widens what must not be rounded on the way.
class BruckCollectives {
 public:
  /// `ranks` are two or more ranks of the communicator, and must outlive this object.
  BruckCollectives(Context& context, std::span<const int> ranks, size_t self)
      : context_(context), ranks_(ranks), self_(self) {}

  Pace pace() const {
    return {context_.pipelining.part_size(ranks_.size()) * ranks_.size(), BruckRounds::kDepth};
  }

  void allreduce(const PieceStream& stream, const Reduction& reduction, Stages& stages) const;
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) const;
  void allgather(ConstBytes in, std::span<const Bytes> out) const;
  /// A part is passed on log2(N) / 2 times on average.
  void alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) const;

 private:
  /// `begin` fills `Segment::out`, and returns its layout. With no `reduction`, there is only an allgather.
  template <class Begin, class Finish>
  void run(size_t count, size_t length, const Reduction* reduction, bool gathers, const Begin& begin,
           const Finish& finish) const;
  /// Calls `visit(extent)` for `count` parts from `first` on: twice if they pass the end of the layout.
  template <class Visit>
  void for_each_run(const Layout& layout, size_t first, size_t count, const Visit& visit) const;
  void post(const BruckRounds::Round& round, const Layout& layout, bool drops_zeros, Segment& segment) const;
  void combine(const BruckRounds::Round& round, const Layout& layout, const Reduction& reduction,
               const Segment& segment) const;

  Context& context_;
  std::span<const int> ranks_;
  size_t self_;
};

}  // namespace hvd::ops::mpi
