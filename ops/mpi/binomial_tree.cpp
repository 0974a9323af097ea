#include "ops/mpi/binomial_tree.h"

namespace hvd::ops::mpi {

BinomialTree::BinomialTree(Context& context, std::span<const int> ranks, size_t root)
    : context_(context),
      ranks_(ranks),
      self_(std::ranges::find(ranks, context.comm.rank) - ranks.begin()),
      chunk_size_(context.pipelining.part_size(ranks.size())) {
  const size_t place = (self_ + ranks.size() - root) % ranks.size();
  to_parent_ = place & -place;
  branch_ = place == 0 ? ranks.size() : std::min(to_parent_, ranks.size() - place);
}

template <class Fill, class Drain>
void BinomialTree::run(const Sizes& sizes, bool goes_up, const Fill& fill, const Drain& drain) const {
  const auto layout_of = [&](size_t step) {
    return Layout(branch_, [&](size_t offset) {
      return Extent{0, sizes[offset]}.chunk(step, chunk_size_).size;
    });
  };
  Window window(context_, layout_of(0).size());
  const auto transfer = [&](Segment& segment, const Layout& layout, bool sends) {
    const auto with = [&](size_t offset, Extent bytes) {
      const int peer = ranks_[member_at(offset)];
      for_each_message(context_.pipelining, bytes, [&](Extent message) {
        sends ? segment.transfers.send(peer, Tag::kGather, message.of(segment.spare))
              : segment.transfers.receive(peer, Tag::kGather, message.of(segment.spare));
      });
    };
    if (sends != goes_up) {
      for (size_t child = 1; child < branch_; child *= 2)
        with(child, layout.range(child, std::min(2 * child, branch_)));
    } else if (to_parent_ != 0) {
      with(ranks_.size() - to_parent_, {0, layout.size()});
    }
  };
  pipeline(
      context_.pipelining.lag, Extent{0, std::ranges::max(sizes)}.chunk_count(chunk_size_),
      [&](size_t step) {
        const Layout layout = layout_of(step);
        fill(step, layout, window[step].spare);
        transfer(window[step], layout, /*sends=*/false);
      },
      [&](size_t step) { transfer(window.settled(step), layout_of(step), /*sends=*/true); },
      [&](size_t step) { drain(step, layout_of(step), window.settled(step).spare); });
}

void BinomialTree::gather(ConstBytes in, std::span<const Bytes> out) const {
  Sizes sizes(branch_, in.size());
  run(
      Sizes(branch_, sizeof(size_t)), /*goes_up=*/true,
      [&](size_t, const Layout&, std::byte* block) { std::memcpy(block, sizes.data(), sizeof(size_t)); },
      [&](size_t, const Layout& layout, const std::byte* block) {
        std::memcpy(sizes.data(), block, layout.size());
      });
  run(
      sizes, /*goes_up=*/true,
      [&](size_t step, const Layout& layout, std::byte* block) {
        cpu::copy(chunk_of(in, step, chunk_size_).data(), block, layout[0].size);
      },
      [&](size_t step, const Layout& layout, const std::byte* block) {
        for (size_t offset = 0; to_parent_ == 0 && offset < branch_; ++offset) {
          const Bytes part = chunk_of(out[member_at(offset)], step, chunk_size_);
          cpu::copy(block + layout[offset].offset, part.data(), part.size());
        }
      });
}

void BinomialTree::scatter(std::span<const ConstBytes> in, Bytes out) const {
  Sizes sizes(branch_);
  for (size_t offset = 0; to_parent_ == 0 && offset < branch_; ++offset)
    sizes[offset] = in[member_at(offset)].size();
  run(
      Sizes(branch_, sizeof(size_t)), /*goes_up=*/false,
      [&](size_t, const Layout& layout, std::byte* block) {
        std::memcpy(block, sizes.data(), layout.size());
      },
      [&](size_t, const Layout& layout, const std::byte* block) {
        std::memcpy(sizes.data(), block, layout.size());
      });
  run(
      sizes, /*goes_up=*/false,
      [&](size_t step, const Layout& layout, std::byte* block) {
        for (size_t offset = 0; to_parent_ == 0 && offset < branch_; ++offset) {
          const ConstBytes part = chunk_of(in[member_at(offset)], step, chunk_size_);
          cpu::copy(part.data(), block + layout[offset].offset, part.size());
        }
      },
      [&](size_t step, const Layout&, const std::byte* block) {
        const Bytes part = chunk_of(out, step, chunk_size_);
        cpu::copy(block, part.data(), part.size());
      });
}

}  // namespace hvd::ops::mpi
