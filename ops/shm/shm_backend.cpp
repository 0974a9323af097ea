#include "ops/shm/shm_backend.h"

#include <array>

#include "ops/cpu/kernels.h"
#include "ops/cpu/tree_reduction.h"

namespace hvd::ops::shm {
namespace {

constexpr size_t kKiB = 1024;

/// Up to this size, every member reads and reduces all the data itself. That takes one round of waiting for
/// the others instead of two.
constexpr size_t kWholeLimit = 8 * kKiB;

/// The least that each of two members must send for `swap` to pay. It waits twice, but halves the cache
/// traffic.
constexpr size_t kSmallestSwap = 32 * kKiB;

/// What is read and then overwritten goes in blocks of this size, while it is still in the first-level cache.
constexpr size_t kBlock = 8 * kKiB;

/// The function that writes into the parts of a result.
auto* copy_for(size_t size) { return size >= cpu::kSmallestStreamed ? cpu::copy_streaming : cpu::copy; }

auto* copy_for(std::span<const Bytes> out) {
  size_t size = 0;
  for (const Bytes part : out) size += part.size();
  return copy_for(size);
}

size_t chunk_size_for(const LocalPeers& host) {
  if (host.threads() > 1) return static_cast<size_t>(host.threads()) * cpu::Workers::kGrain;
  // Where ranks take turns on the cores, each step costs a round of context switches.
  return host.crowded() ? 256 * kKiB : 64 * kKiB;
}

size_t part_size_for(size_t chunk_size, size_t members) {
  const size_t wanted = std::max(chunk_size / (members - 1), 16 * kKiB);
  return std::min(wanted, kSlotSize / members) / 64 * 64;
}

/// A member's own operand of a reduction into `out`. It needs no staging buffer: `out` can hold it if it must
/// be prescaled.
const std::byte* own_operand(const std::byte* in, Bytes out, const Reduction& reduction) {
  if (reduction.prescale == 1.0) return in;
  cpu::scale(reduction.dtype, in, out.data(), out.size(), reduction.prescale);
  return out.data();
}

/// Runs `send` one step ahead of `receive`, so that a member has work while its last buffer is being read.
template <class Send, class Receive>
void pipeline(size_t steps, const Send& send, const Receive& receive) {
  for (size_t step = 0; step <= steps; ++step) {
    if (step < steps) send(step);
    if (step > 0) receive(step - 1);
  }
}

}  // namespace

ShmBackend::ShmBackend(LocalPeers& host, const RankSet& members, int id)
    : channel_(host, members, id),
      workers_(host.workers()),
      chunk_size_(chunk_size_for(host)),
      part_size_(part_size_for(chunk_size_, channel_.size())),
      sources_(channel_.size()) {
  if (channel_.size() > TreeCollectives::kMostWithoutTree) tree_.emplace(channel_);
}

void ShmBackend::stage(size_t step, const PieceStream& stream, Extent chunk, const Reduction& reduction) {
  std::byte* buffer = channel_.acquire(step);
  workers_.spread(chunk, [&](Extent share) {
    stream.for_each(share, [&](Piece part, size_t at) {
      cpu::scale(reduction.dtype, part.in, buffer + (share.offset - chunk.offset) + at, part.size,
                 reduction.prescale);
    });
  });
  channel_.publish(step);
}

void ShmBackend::stage_parts(size_t step, std::span<const ConstBytes> in, const Reduction& reduction) {
  std::byte* buffer = channel_.acquire(step);
  const auto part_for = [&](size_t peer) { return chunk_of(in[peer], step, part_size_); };
  channel_.for_each_peer([&](size_t peer) {
    const ConstBytes part = part_for(peer);
    cpu::scale(reduction.dtype, part.data(), buffer + peer * part_size_, part.size(), reduction.prescale);
  });
  channel_.publish(step, [&](size_t peer) { return !part_for(peer).empty(); });
}

template <class Use>
void ShmBackend::with_sources(size_t step, const Use& use) {
  for (size_t member = 0; member < sources_.size(); ++member) sources_[member] = channel_.await(member, step);
  use();
  channel_.for_each_peer([&](size_t peer) { channel_.release(peer, step); });
}

void ShmBackend::reduce_sources(const Reduction& reduction, size_t offset, Bytes out) {
  const cpu::TreeReduction in_order(reduction);
  workers_.spread({0, out.size()}, [&](Extent share) {
    in_order.reduce(sources_, offset + share.offset, out.data() + share.offset, share.size);
  });
}

void ShmBackend::unstage(const std::byte* buffer, const PieceStream& stream, Extent chunk) {
  workers_.spread(chunk, [&](Extent share) {
    stream.for_each(share, [&](Piece part, size_t at) {
      cpu::copy(buffer + (share.offset - chunk.offset) + at, part.out, part.size);
    });
  });
}

template <class Work>
void ShmBackend::in_blocks(Extent extent, const Work& work) {
  workers_.spread(extent, [&](Extent share) {
    for (size_t index = 0; index < share.chunk_count(kBlock); ++index) work(share.chunk(index, kBlock));
  });
}

void ShmBackend::allreduce(std::span<const Piece> pieces, const Reduction& reduction) {
  const PieceStream stream(pieces);
  if (tree_ && tree_->allreduce(stream, reduction)) return;
  channel_.next_operation(stream.whole().size);
  if (stream.whole().size <= kWholeLimit) {
    allreduce_whole(stream, reduction);
  } else if (channel_.size() == 2) {
    allreduce_pair(stream, reduction);
  } else {
    allreduce_in_shares(stream, reduction);
  }
}

/// Every member reduces everything, in one step.
void ShmBackend::allreduce_whole(const PieceStream& stream, const Reduction& reduction) {
  stage(0, stream, stream.whole(), reduction);
  with_sources(0, [&] {
    stream.for_each(stream.whole(), [&](Piece part, size_t at) {
      cpu::reduce(reduction, sources_, at, part.out, part.size);
    });
  });
}

/// For two members. Each stages half of a chunk, and the other reduces it right in that buffer. A cache line
/// then carries data both ways, which halves the traffic between the cores.
void ShmBackend::allreduce_pair(const PieceStream& stream, const Reduction& reduction) {
  const size_t self = channel_.self();
  const size_t peer = 1 - self;
  channel_.use_few_slots();
  const auto half = [&](size_t step, size_t member) {
    return stream.whole().chunk(step, 2 * chunk_size_).share(member, 2);
  };
  const auto reduce_borrowed = [&](size_t step) {
    std::byte* buffer = channel_.await(peer, step);
    const Extent own = half(step, self);
    workers_.spread(own, [&](Extent share) {
      stream.for_each(share, [&](Piece part, size_t at) {
        std::byte* theirs = buffer + (share.offset - own.offset) + at;
        std::array<const std::byte*, 2> sources{theirs, theirs};
        sources[self] = own_operand(part.in, {part.out, part.size}, reduction);
        for (size_t done = 0; done < part.size; done += kBlock) {
          const size_t size = std::min(kBlock, part.size - done);
          cpu::reduce(reduction, sources, done, theirs + done, size);
          cpu::copy(theirs + done, part.out + done, size);
        }
      });
    });
    channel_.release(peer, step);
  };
  const size_t count = stream.whole().chunk_count(2 * chunk_size_);
  for (size_t step = 0; step < count + 2; ++step) {
    if (step < count) stage(step, stream, half(step, peer), reduction);
    if (step >= 1 && step <= count) reduce_borrowed(step - 1);
    if (step >= 2) unstage(channel_.acquire(step - 2), stream, half(step - 2, peer));
  }
}

/// Every member reduces its share of each chunk and copies the other shares. Chunk i travels in step 2i, and
/// its reduced shares in step 2i + 1.
void ShmBackend::allreduce_in_shares(const PieceStream& stream, const Reduction& reduction) {
  const size_t members = channel_.size();
  const size_t length = part_size_ * members;
  const auto chunk = [&](size_t index) { return stream.whole().chunk(index, length); };
  const auto reduce_share = [&](size_t index) {
    const Extent share = chunk(index).share(channel_.self(), members);
    std::byte* reduced = channel_.acquire(2 * index + 1);
    with_sources(2 * index, [&] {
      reduce_sources(reduction, share.offset - chunk(index).offset, {reduced, share.size});
    });
    channel_.publish(2 * index + 1);
    unstage(reduced, stream, share);
  };
  const auto collect_shares = [&](size_t index) {
    channel_.for_each_peer([&](size_t peer) {
      unstage(channel_.await(peer, 2 * index + 1), stream, chunk(index).share(peer, members));
      channel_.release(peer, 2 * index + 1);
    });
  };
  const size_t count = stream.whole().chunk_count(length);
  for (size_t index = 0; index < count + 2; ++index) {
    if (index < count) stage(2 * index, stream, chunk(index), reduction);
    if (index >= 1 && index <= count) reduce_share(index - 1);
    if (index >= 2) collect_shares(index - 2);
  }
}

/// As in `allreduce_pair`, a buffer carries data both ways: the first half of a chunk goes out in it, and the
/// second half of the peer's chunk comes back.
template <class Take, class Keep>
void ShmBackend::swap(ConstBytes sent, const Reduction& reduction, size_t received, const Take& take,
                      size_t kept, const Keep& keep) {
  const size_t peer = 1 - channel_.self();
  channel_.use_few_slots();
  const auto half = [&](size_t size, size_t step, size_t which) {
    return Extent{0, size}.chunk(step, 2 * chunk_size_).share(which, 2);
  };
  const auto put = [&](Extent part, std::byte* buffer) {
    cpu::scale(reduction.dtype, sent.data() + part.offset, buffer, part.size, reduction.prescale);
  };
  const auto trade = [&](std::byte* buffer, Extent taken, Extent answer) {
    in_blocks({0, std::max(taken.size, answer.size)}, [&](Extent block) {
      take(buffer + block.offset, taken.within(block));
      put(answer.within(block), buffer + block.offset);
    });
  };
  const size_t count = Extent{0, std::max(sent.size(), received)}.chunk_count(2 * chunk_size_);
  for (size_t step = 0; step < count + 2; ++step) {
    if (step < count) {
      put(half(sent.size(), step, 0), channel_.acquire(step));
      channel_.publish(step);
      keep(half(kept, step, 0));
    }
    if (step >= 1 && step <= count) {
      trade(channel_.await(peer, step - 1), half(received, step - 1, 0), half(sent.size(), step - 1, 1));
      channel_.release(peer, step - 1);
      keep(half(kept, step - 1, 1));
    }
    if (step >= 2) trade(channel_.acquire(step - 2), half(received, step - 2, 1), {});
  }
  keep(Extent{0, kept}.within({count * 2 * chunk_size_, kept}));
}

/// Each chunk goes one way in a buffer of its own, so the sender need not wait for an answer.
template <class Take, class Keep>
void ShmBackend::pass(ConstBytes sent, const Reduction& reduction, size_t received, const Take& take,
                      size_t kept, const Keep& keep) {
  const size_t peer = 1 - channel_.self();
  const auto send = [&](size_t step) {
    if (const ConstBytes chunk = chunk_of(sent, step, chunk_size_); !chunk.empty()) {
      std::byte* buffer = channel_.acquire(step);
      workers_.spread({0, chunk.size()}, [&](Extent share) {
        cpu::scale(reduction.dtype, chunk.data() + share.offset, buffer + share.offset, share.size,
                   reduction.prescale);
      });
      channel_.publish(step);
    }
    keep(Extent{0, kept}.chunk(step, chunk_size_));
  };
  const auto receive = [&](size_t step) {
    const Extent chunk = Extent{0, received}.chunk(step, chunk_size_);
    if (chunk.size == 0) return;
    std::byte* buffer = channel_.await(peer, step);
    in_blocks({0, chunk.size}, [&](Extent block) {
      take(buffer + block.offset, chunk.within(block));
      make_dirty(block.of(buffer));
    });
    channel_.release(peer, step);
  };
  pipeline(Extent{0, std::max({sent.size(), received, kept})}.chunk_count(chunk_size_), send, receive);
}

template <class Take, class Keep>
void ShmBackend::exchange(ConstBytes sent, const Reduction& reduction, size_t received, const Take& take,
                          size_t kept, const Keep& keep) {
  channel_.next_operation(std::max(sent.size(), received));
  if (std::min(sent.size(), received) >= kSmallestSwap)
    return swap(sent, reduction, received, take, kept, keep);
  pass(sent, reduction, received, take, kept, keep);
}

void ShmBackend::copy_pair(ConstBytes sent, ConstBytes kept, std::span<const Bytes> out) {
  const Bytes received = out[1 - channel_.self()];
  const auto copy = copy_for(out);
  const auto take = [&](const std::byte* buffer, Extent part) {
    copy(buffer, received.data() + part.offset, part.size);
  };
  const auto keep = [&](Extent part) {
    copy(kept.data() + part.offset, out[channel_.self()].data() + part.offset, part.size);
  };
  exchange(sent, {}, received.size(), take, kept.size(), keep);
}

void ShmBackend::reducescatter_pair(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) {
  const size_t self = channel_.self();
  const auto take = [&](const std::byte* theirs, Extent part) {
    std::array sources{theirs, theirs};
    sources[self] = own_operand(in[self].data() + part.offset, part.of(out.data()), reduction);
    cpu::reduce(reduction, sources, 0, out.data() + part.offset, part.size);
  };
  exchange(in[1 - self], reduction, out.size(), take, 0, [](Extent) {});
}

void ShmBackend::reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) {
  if (in.size() == 2) return reducescatter_pair(in, out, reduction);
  if (tree_ && tree_->reducescatter(in, out, reduction)) return;
  channel_.next_operation();
  const size_t self = channel_.self();
  const auto send = [&](size_t step) { stage_parts(step, in, reduction); };
  const auto receive = [&](size_t step) {
    const Bytes part = chunk_of(out, step, part_size_);
    if (part.empty()) return;
    sources_[self] = own_operand(chunk_of(in[self], step, part_size_).data(), part, reduction);
    channel_.for_each_peer(
        [&](size_t peer) { sources_[peer] = channel_.await(peer, step) + self * part_size_; });
    reduce_sources(reduction, 0, part);
    channel_.for_each_peer([&](size_t peer) { channel_.release(peer, step); });
  };
  pipeline(longest(in).chunk_count(part_size_), send, receive);
}

void ShmBackend::alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) {
  const size_t self = channel_.self();
  if (out.size() == 2) return copy_pair(in[1 - self], in[self], out);
  if (tree_ && tree_->alltoall(in, out)) return;
  channel_.next_operation();
  const auto copy = copy_for(out);
  const auto send = [&](size_t step) {
    stage_parts(step, in, {});
    const ConstBytes own = chunk_of(in[self], step, part_size_);
    copy(own.data(), chunk_of(out[self], step, part_size_).data(), own.size());
  };
  const auto receive = [&](size_t step) {
    channel_.for_each_peer([&](size_t peer) {
      const Bytes part = chunk_of(out[peer], step, part_size_);
      if (part.empty()) return;
      copy(channel_.await(peer, step) + self * part_size_, part.data(), part.size());
      channel_.release(peer, step);
    });
  };
  pipeline(std::max(longest(in).chunk_count(part_size_), longest(out).chunk_count(part_size_)), send,
           receive);
}

void ShmBackend::allgather(ConstBytes in, std::span<const Bytes> out) {
  if (out.size() == 2) return copy_pair(in, in, out);
  if (tree_ && tree_->allgather(in, out)) return;
  channel_.next_operation(longest(out).size);
  const auto copy = copy_for(out);
  const auto send = [&](size_t step) {
    const ConstBytes chunk = chunk_of(in, step, chunk_size_);
    if (chunk.empty()) return;
    cpu::copy(chunk.data(), channel_.acquire(step), chunk.size());
    channel_.publish(step);
    copy(chunk.data(), chunk_of(out[channel_.self()], step, chunk_size_).data(), chunk.size());
  };
  const auto receive = [&](size_t step) {
    channel_.for_each_peer([&](size_t peer) {
      const Bytes chunk = chunk_of(out[peer], step, chunk_size_);
      if (chunk.empty()) return;
      copy(channel_.await(peer, step), chunk.data(), chunk.size());
      channel_.release(peer, step);
    });
  };
  pipeline(longest(out).chunk_count(chunk_size_), send, receive);
}

void ShmBackend::broadcast(std::span<const Piece> pieces, int root) {
  const PieceStream stream(pieces);
  const auto sender = static_cast<size_t>(root);
  if (tree_ && tree_->broadcast(stream, sender)) return;
  channel_.next_operation(stream.whole().size);
  const auto copy = copy_for(stream.whole().size);
  for (size_t step = 0; step < stream.whole().chunk_count(chunk_size_); ++step) {
    const Extent chunk = stream.whole().chunk(step, chunk_size_);
    if (channel_.self() == sender) {
      stage(step, stream, chunk, {});
      stream.for_each(chunk, [&](Piece part, size_t) { copy(part.in, part.out, part.size); });
    } else {
      std::byte* buffer = channel_.await(sender, step);
      in_blocks(chunk, [&](Extent block) {
        std::byte* staged = buffer + (block.offset - chunk.offset);
        stream.for_each(block, [&](Piece part, size_t at) { copy(staged + at, part.out, part.size); });
        if (channel_.size() == 2) make_dirty({staged, block.size});
      });
      channel_.release(sender, step);
    }
  }
}

}  // namespace hvd::ops::shm
