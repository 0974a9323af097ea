#include "ops/mpi/bruck.h"

#include "ops/cpu/zero_blocks.h"

namespace hvd::ops::mpi {

template <class Visit>
void BruckCollectives::for_each_run(const Layout& layout, size_t first, size_t count,
                                    const Visit& visit) const {
  first %= ranks_.size();
  visit(layout.range(first, std::min(first + count, ranks_.size())));
  if (first + count > ranks_.size()) visit(layout.range(0, first + count - ranks_.size()));
}

void BruckCollectives::post(const BruckRounds::Round& round, const Layout& layout, bool drops_zeros,
                            Segment& segment) const {
  const auto for_messages = [&](size_t first, const auto& visit) {
    for_each_run(layout, first, round.count,
                 [&](Extent run) { for_each_message(context_.pipelining, run, visit); });
  };
  const Tag tag = round.reduces ? Tag::kScatter : Tag::kGather;
  for_messages(round.first_received, [&](Extent message) {
    segment.transfers.receive_restoring_zeros(ranks_[round.from], tag,
                                              message.of(round.reduces ? segment.inbox : segment.out));
  });
  for_messages(round.first_sent, [&](Extent message) {
    const ConstBytes data = message.of(segment.out);
    segment.transfers.send(ranks_[round.to], tag,
                           drops_zeros ? cpu::drop_zero_blocks(data, segment.outbox + message.offset) : data);
  });
}

/// A float16 sum could overflow although the average does not. So each round halves it, which is exact, and
/// the last one makes up for that.
void BruckCollectives::combine(const BruckRounds::Round& round, const Layout& layout,
                               const Reduction& reduction, const Segment& segment) const {
  const bool halves = may_overflow_in_stages(reduction);
  Reduction step{.dtype = reduction.dtype, .combine = reduction.combine, .postscale = halves ? 0.5 : 1.0};
  if (round.distance == 1) {
    step = reduction;
    if (halves) step.postscale *= static_cast<double>(std::bit_floor(ranks_.size() - 1));
  }
  const std::array<const std::byte*, 2> sources{segment.out, segment.inbox};
  for_each_run(layout, self_, round.count, [&](Extent run) {
    cpu::reduce(step, sources, run.offset, segment.out + run.offset, run.size);
  });
  if (!halves) return;
  // Unless the members are a power of two, the first round brings nothing for these parts.
  for_each_run(layout, self_ + round.count, round.distance - round.count, [&](Extent run) {
    cpu::scale(step.dtype, segment.out + run.offset, segment.out + run.offset, run.size, 0.5);
  });
}

template <class Begin, class Finish>
void BruckCollectives::run(size_t count, size_t length, const Reduction* reduction, bool gathers,
                           const Begin& begin, const Finish& finish) const {
  Window window(context_, {length, BruckRounds::kDepth});
  std::array<Layout, BruckRounds::kDepth + 1> layouts;
  const auto layout = [&](size_t index) -> Layout& { return layouts[index % layouts.size()]; };
  BruckRounds(ranks_.size(), self_, reduction != nullptr, gathers)
      .run(
          window, count, [&](size_t index, Segment& segment) { layout(index) = begin(index, segment); },
          [&](size_t index, Segment& segment, const BruckRounds::Round& round) {
            post(round, layout(index), reduction != nullptr, segment);
          },
          [&](size_t index, Segment& segment, const BruckRounds::Round& round) {
            if (round.reduces) combine(round, layout(index), *reduction, segment);
          },
          [&](size_t index, Segment& segment) { finish(index, segment, layout(index)); });
}

void BruckCollectives::allreduce(const PieceStream& stream, const Reduction& reduction,
                                 Stages& stages) const {
  const size_t length = pace().length;
  const auto begin = [&](size_t index, Segment& segment) {
    stages.before(index);
    const Extent extent = stream.whole().chunk(index, length);
    segment.out = output_block(stream, extent, segment.spare);
    copy_to_block(stream, extent, reduction, segment.out);
    return Layout(ranks_.size(), [&](size_t member) { return extent.share(member, ranks_.size()).size; });
  };
  const auto finish = [&](size_t index, const Segment& segment, const Layout&) {
    copy_from_block(segment.out, stream, stream.whole().chunk(index, length));
    stages.after(index);
  };
  run(stream.whole().chunk_count(length), std::min(length, stream.whole().size), &reduction, /*gathers=*/true,
      begin, finish);
}

void BruckCollectives::reducescatter(std::span<const ConstBytes> in, Bytes out,
                                     const Reduction& reduction) const {
  const Steps steps(in, pace().length);
  const auto begin = [&](size_t step, Segment& segment) {
    segment.out = segment.spare;
    steps.pack(step, reduction, segment.out);
    return steps.layout(step);
  };
  const auto finish = [&](size_t step, const Segment& segment, const Layout& layout) {
    cpu::copy(segment.out + layout[self_].offset, steps.part(out, step).data(), layout[self_].size);
  };
  run(steps.count(), steps.block_size(), &reduction, /*gathers=*/false, begin, finish);
}

void BruckCollectives::allgather(ConstBytes in, std::span<const Bytes> out) const {
  const Steps steps(out, pace().length);
  const auto begin = [&](size_t step, Segment& segment) {
    Layout layout = steps.layout(step);
    segment.out = segment.spare;
    cpu::copy(steps.part(in, step).data(), segment.out + layout[self_].offset, layout[self_].size);
    return layout;
  };
  const auto finish = [&](size_t step, const Segment& segment, const Layout&) {
    steps.unpack(step, segment.out);
  };
  run(steps.count(), steps.block_size(), nullptr, /*gathers=*/true, begin, finish);
}

/// Slot s starts with the part for the member s places ahead, padded to the longest. It moves on by each
/// power of two that s contains, and so ends with the part from the member s places behind.
void BruckCollectives::alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) const {
  const size_t members = ranks_.size();
  const size_t length = std::min(longest(in).size, context_.pipelining.part_size(members));
  if (length == 0) return;
  Window window(context_, {length * members, 0});
  Segment& segment = window[0];
  const auto slot = [&](size_t index) { return segment.spare + index * length; };
  const auto pass_on = [&](size_t distance) {
    const auto for_each_moved = [&](const auto& visit) {
      size_t size = 0;
      for (size_t index = distance; index < members; index = (index + 1) | distance, size += length)
        visit(slot(index), size);
      return size;
    };
    const size_t size =
        for_each_moved([&](std::byte* part, size_t at) { cpu::copy(part, segment.outbox + at, length); });
    for_each_message(context_.pipelining, {0, size}, [&](Extent message) {
      segment.transfers.receive(ranks_[(self_ + members - distance) % members], Tag::kScatter,
                                message.of(segment.inbox));
      segment.transfers.send(ranks_[(self_ + distance) % members], Tag::kScatter, message.of(segment.outbox));
    });
    window.settled(0);
    for_each_moved([&](std::byte* part, size_t at) { cpu::copy(segment.inbox + at, part, length); });
  };
  for (size_t step = 0; step < longest(in).chunk_count(length); ++step) {
    for (size_t index = 0; index < members; ++index) {
      const ConstBytes part = chunk_of(in[(self_ + index) % members], step, length);
      std::fill(std::ranges::copy(part, slot(index)).out, slot(index + 1), std::byte{0});
    }
    for (size_t distance = 1; distance < members; distance *= 2) pass_on(distance);
    for (size_t index = 0; index < members; ++index) {
      const Bytes part = chunk_of(out[(self_ + members - index) % members], step, length);
      cpu::copy(slot(index), part.data(), part.size());
    }
  }
}

}  // namespace hvd::ops::mpi
