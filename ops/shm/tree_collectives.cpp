#include "ops/shm/tree_collectives.h"

#include <array>

#include "ops/base/buffer.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/tree_reduction.h"

namespace hvd::ops::shm {
namespace {

using cpu::TreeReduction;

/// The steps of a collective, each with a staging buffer of its own.
enum TreeStep : size_t { kInputStep, kUpStep, kDownStep };

/// A call is too large for the tree once each member's part of it would reach these sizes.
constexpr size_t kReducedPerMember = 4096;
constexpr size_t kCopiedPerMember = 512;
constexpr size_t kLongestRoutedPart = 256;

void fill_from(const PieceStream& stream, const Reduction& reduction, std::byte* buffer) {
  stream.for_each(stream.whole(), [&](Piece part, size_t at) {
    cpu::scale(reduction.dtype, part.in, buffer + at, part.size, reduction.prescale);
  });
}

void write_outputs(const std::byte* buffer, const PieceStream& stream, Extent extent) {
  stream.for_each(
      extent, [&](Piece part, size_t at) { cpu::copy(buffer + extent.offset + at, part.out, part.size); });
}

template <class Buffers>
size_t total_size_of(const Buffers& buffers) {
  size_t size = 0;
  for (const auto& buffer : buffers) size += buffer.size();
  return size;
}

/// One all-reduce in the order of `TreeReduction`. The data is cut into up to 8 shares, so that the members
/// of a group divide its work. A share goes up and down the tree between its owners, one in each group.
class TreeAllreduce {
 public:
  TreeAllreduce(Channel& channel, std::vector<size_t>& readers, const PieceStream& stream,
                const Reduction& reduction)
      : channel_(channel),
        readers_(readers),
        stream_(stream),
        reduction_(reduction),
        steps_(reduction),
        shares_(std::clamp<size_t>(stream.whole().size / kSmallestShare, 1, kGroup)),
        groups_(TreeReduction::group_count(channel.size())),
        group_(channel.self() / kGroup),
        first_(group_ * kGroup),
        owners_end_(std::min(first_ + shares_, channel.size())) {}

  void run() {
    channel_.next_operation(steps_.partial_size(stream_.whole().size));
    fill_from(stream_, reduction_, channel_.acquire(kInputStep));
    list_neighbours(owners_end_);
    channel_.publish_to(kInputStep, readers_);
    if (channel_.self() < owners_end_) {
      std::byte* partial = reduce_group();
      std::byte* result = channel_.acquire(kDownStep);
      add_children(partial, result);
      if (group_ > 0) exchange_with_parent(result);
      list_neighbours(first_ + size_of_group(group_));
      knomial::for_each_child(group_, groups_, [&](size_t child, size_t) {
        readers_.push_back(owner(child, channel_.self() - first_));
      });
      channel_.publish_to(kDownStep, readers_);
    }
    for (size_t member = first_; member < owners_end_; ++member) {
      const std::byte* result = channel_.await(member, kDownStep);
      for_each_share_of(member, [&](size_t, Extent share) { write_outputs(result, stream_, share); });
      channel_.release(member, kDownStep);
    }
  }

 private:
  static constexpr size_t kGroup = TreeReduction::kGroup;
  static constexpr size_t kSmallestShare = 2048;

  size_t size_of_group(size_t group) const { return std::min(kGroup, channel_.size() - group * kGroup); }
  /// Only the last group can be short, so that a member owns several shares. That group has no children.
  size_t owner(size_t group, size_t share) const { return group * kGroup + share % size_of_group(group); }

  /// Calls `visit(index, extent)` for the shares that a member of this group owns.
  template <class Visit>
  void for_each_share_of(size_t member, const Visit& visit) const {
    for (size_t index = member - first_; index < shares_; index += size_of_group(group_)) {
      visit(index, stream_.whole().share(index, shares_));
    }
  }

  /// Sets `readers_` to the other members of this group that come before `end`.
  void list_neighbours(size_t end) {
    readers_.clear();
    for (size_t member = first_; member < end; ++member) {
      if (member != channel_.self()) readers_.push_back(member);
    }
  }

  std::byte* reduce_group() {
    std::byte* partial = channel_.acquire(kUpStep);
    std::array<const std::byte*, kGroup> buffers{};
    const std::span inputs = std::span(buffers).first(size_of_group(group_));
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = channel_.await(first_ + i, kInputStep);
    for_each_share_of(channel_.self(), [&](size_t, Extent share) {
      steps_.begin(inputs, share.offset, partial + steps_.partial_size(share.offset), share.size);
    });
    for (size_t i = 0; i < inputs.size(); ++i) channel_.release(first_ + i, kInputStep);
    return partial;
  }

  /// In the root group, this fills `result`.
  void add_children(std::byte* partial, std::byte* result) {
    const size_t index = channel_.self() - first_;
    const Extent share = stream_.whole().share(index, shares_);
    const size_t at = steps_.partial_size(share.offset);
    knomial::for_each_child(group_, groups_, [&](size_t child, size_t end) {
      const std::byte* theirs = channel_.await(owner(child, index), kUpStep) + at;
      if (group_ == 0 && end == groups_) {
        steps_.finish(partial + at, theirs, result + share.offset, share.size);
      } else {
        steps_.add(partial + at, theirs, share.size);
      }
      channel_.release(owner(child, index), kUpStep);
    });
  }

  void exchange_with_parent(std::byte* result) {
    const size_t parent = knomial::parent_of(group_);
    readers_.clear();
    for_each_share_of(channel_.self(),
                      [&](size_t index, Extent) { readers_.push_back(owner(parent, index)); });
    channel_.publish_to(kUpStep, readers_);
    for_each_share_of(channel_.self(), [&](size_t index, Extent share) {
      const std::byte* theirs = channel_.await(owner(parent, index), kDownStep);
      cpu::copy(theirs + share.offset, result + share.offset, share.size);
      channel_.release(owner(parent, index), kDownStep);
    });
  }

  Channel& channel_;
  std::vector<size_t>& readers_;
  const PieceStream& stream_;
  const Reduction& reduction_;
  const TreeReduction steps_;
  const size_t shares_;
  const size_t groups_;
  const size_t group_;       // This member's.
  const size_t first_;       // The first member of that group.
  const size_t owners_end_;  // The group's members before this one own shares.
};

}  // namespace

size_t TreeCollectives::largest_reduction() const {
  return std::min(channel_.size() * kReducedPerMember, kSlotSize / TreeReduction::kMostGrowth);
}

size_t TreeCollectives::largest_copy() const {
  return std::clamp<size_t>(channel_.size() * kCopiedPerMember, 8192, kSlotSize);
}

bool TreeCollectives::allreduce(const PieceStream& stream, const Reduction& reduction) {
  if (stream.whole().size > largest_reduction()) return false;
  if (stream.whole().size > 0) TreeAllreduce(channel_, readers_, stream, reduction).run();
  return true;
}

/// An all-reduce of all parts, of which each member keeps its own.
bool TreeCollectives::reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) {
  const size_t size = total_size_of(in);
  if (size > largest_copy()) return false;
  const Buffer all(size);
  size_t end = 0;
  for (const ConstBytes part : in) {
    cpu::copy(part.data(), all.data() + end, part.size());
    end += part.size();
  }
  const Piece piece{all.data(), all.data(), size};
  if (!allreduce(PieceStream({&piece, 1}), reduction)) return false;
  cpu::copy(all.data() + total_size_of(in.first(channel_.self())), out.data(), out.size());
  return true;
}

template <class Fill, class Take>
void TreeCollectives::pass_down(size_t root, size_t size, const Fill& fill, const Take& take) {
  const size_t count = channel_.size();
  const size_t node = (channel_.self() + count - root) % count;
  readers_.clear();
  knomial::for_each_child(node, count,
                          [&](size_t child, size_t) { readers_.push_back((root + child) % count); });
  // The last children have the largest branches, so they are woken first.
  std::ranges::reverse(readers_);
  if (node == 0) fill(channel_.acquire(kDownStep));
  const size_t source = node == 0 ? root : (root + knomial::parent_of(node)) % count;
  const std::byte* buffer = channel_.await(source, kDownStep);
  if (node > 0 && !readers_.empty()) cpu::copy(buffer, channel_.acquire(kDownStep), size);
  channel_.publish_to(kDownStep, readers_);
  take(buffer);
  channel_.release(source, kDownStep);
}

bool TreeCollectives::broadcast(const PieceStream& stream, size_t root) {
  const Extent whole = stream.whole();
  if (whole.size > largest_copy()) return false;
  channel_.next_operation(whole.size);
  pass_down(
      root, whole.size, [&](std::byte* buffer) { fill_from(stream, {}, buffer); },
      [&](const std::byte* buffer) { write_outputs(buffer, stream, whole); });
  return true;
}

/// Each member collects the parts of its branch, at the places that they have in the whole result.
bool TreeCollectives::allgather(ConstBytes in, std::span<const Bytes> out) {
  const size_t size = total_size_of(out);
  if (size > largest_copy()) return false;
  channel_.next_operation(size);
  const size_t self = channel_.self();
  const auto collect = [&](std::byte* buffer) {
    size_t at = total_size_of(out.first(self));
    cpu::copy(in.data(), buffer + at, in.size());
    at += in.size();
    knomial::for_each_child(self, out.size(), [&](size_t child, size_t end) {
      const size_t length = total_size_of(out.subspan(child, end - child));
      cpu::copy(channel_.await(child, kUpStep) + at, buffer + at, length);
      channel_.release(child, kUpStep);
      at += length;
    });
  };
  if (self > 0) {
    collect(channel_.acquire(kUpStep));
    channel_.publish_to(kUpStep, std::array{knomial::parent_of(self)});
  }
  pass_down(0, size, collect, [&](const std::byte* buffer) {
    for (const Bytes part : out) {
      cpu::copy(buffer, part.data(), part.size());
      buffer += part.size();
    }
  });
  return true;
}

/// Bruck's algorithm with a radix of 8. Block i of a buffer has i members to travel in all, and each step
/// moves it by one digit of i. No member knows the others' sizes, so they first agree on the size of a block.
bool TreeCollectives::alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) {
  const size_t count = channel_.size();
  const size_t self = channel_.self();
  uint64_t block = longest(in).size;
  const Piece piece{reinterpret_cast<std::byte*>(&block), reinterpret_cast<std::byte*>(&block),
                    sizeof(block)};
  allreduce(PieceStream({&piece, 1}), {.dtype = DType::kUInt64, .combine = Combine::kMax});
  if (block > std::min(kLongestRoutedPart, kSlotSize / count)) return false;

  channel_.next_operation();
  std::byte* buffer = channel_.acquire(0);
  for (size_t i = 0; i < count; ++i) {
    const ConstBytes part = in[(self + i) % count];
    cpu::copy(part.data(), buffer + i * block, part.size());
  }
  for (size_t step = 0, span = 1; span < count; ++step, span *= knomial::kRadix) {
    const size_t end = std::min(span * knomial::kRadix, count);
    readers_.clear();
    for (size_t distance = span; distance < end; distance += span) {
      readers_.push_back((self + distance) % count);
    }
    channel_.publish_to(step, readers_);
    buffer = channel_.acquire(step + 1);
    for (size_t distance = 0; distance < end; distance += span) {
      const size_t source = (self + count - distance) % count;
      const std::byte* theirs = channel_.await(source, step);
      for (size_t i = distance; i < count; i += span * knomial::kRadix) {
        cpu::copy(theirs + i * block, buffer + i * block, std::min(span, count - i) * block);
      }
      channel_.release(source, step);
    }
  }
  for (size_t i = 0; i < count; ++i) {
    const Bytes part = out[(self + count - i) % count];
    cpu::copy(buffer + i * block, part.data(), part.size());
  }
  return true;
}

}  // namespace hvd::ops::shm
