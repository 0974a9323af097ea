#include "ops/shm/shm_backend.h"

#include <array>

#include "ops/cpu/kernels.h"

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

size_t chunk_size_for(const LocalPeers& host) {
  if (host.threads() > 1) return static_cast<size_t>(host.threads()) * cpu::Workers::kGrain;
  // Where ranks take turns on the cores, each step costs a round of context switches.
  return host.crowded() ? 256 * kKiB : 64 * kKiB;
}

size_t part_size_for(size_t chunk_size, size_t members) {
  const size_t wanted = std::max(chunk_size / (members - 1), 16 * kKiB);
  return std::min(wanted, kSlotSize / members) / 64 * 64;
}

/// Writes to each cache line that this rank has read. The buffer's owner can then take the line back in one
/// transfer. Between cores with no common cache, that takes half as long as invalidating a clean copy.
void make_dirty(Bytes lines) {
  for (size_t at = 0; at < lines.size(); at += 64) lines[at] = {};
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
      sources_(channel_.size()) {}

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

void ShmBackend::stage_parts(size_t step, std::span<const ConstBytes> in, const Reduction& reduction,
                             bool own_too) {
  std::byte* buffer = channel_.acquire(step);
  const auto part_for = [&](size_t member) { return chunk_of(in[member], step, part_size_); };
  const auto fill = [&](size_t member) {
    const ConstBytes part = part_for(member);
    cpu::scale(reduction.dtype, part.data(), buffer + member * part_size_, part.size(), reduction.prescale);
  };
  channel_.for_each_peer(fill);
  channel_.publish(step, [&](size_t member) { return !part_for(member).empty(); });
  if (own_too) fill(channel_.self());
}

template <class Use>
void ShmBackend::with_sources(size_t step, const Use& use) {
  for (size_t member = 0; member < sources_.size(); ++member) sources_[member] = channel_.await(member, step);
  use();
  channel_.for_each_peer([&](size_t peer) { channel_.release(peer, step); });
}

void ShmBackend::reduce_sources(const Reduction& reduction, size_t offset, Bytes out) {
  workers_.spread({0, out.size()}, [&](Extent share) {
    cpu::reduce(reduction, sources_, offset + share.offset, out.data() + share.offset, share.size);
  });
}

void ShmBackend::unstage(const std::byte* buffer, const PieceStream& stream, Extent chunk) {
  workers_.spread(chunk, [&](Extent share) {
    stream.for_each(share, [&](Piece part, size_t at) {
      cpu::copy(buffer + (share.offset - chunk.offset) + at, part.out, part.size);
    });
  });
}

void ShmBackend::allreduce(std::span<const Piece> pieces, const Reduction& reduction) {
  const PieceStream stream(pieces);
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
        sources[self] = reduction.prescale == 1.0 ? part.in : part.out;
        if (reduction.prescale != 1.0)
          cpu::scale(reduction.dtype, part.in, part.out, part.size, reduction.prescale);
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

void ShmBackend::reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) {
  channel_.next_operation();
  const auto send = [&](size_t step) { stage_parts(step, in, reduction, /*own_too=*/true); };
  const auto receive = [&](size_t step) {
    const Bytes part = chunk_of(out, step, part_size_);
    if (!part.empty())
      with_sources(step, [&] { reduce_sources(reduction, channel_.self() * part_size_, part); });
  };
  pipeline(longest(in).chunk_count(part_size_), send, receive);
}

/// As in `allreduce_pair`, a buffer carries data both ways: the first half of a chunk goes out in it, and the
/// second half of the peer's chunk comes back.
void ShmBackend::swap(ConstBytes sent, ConstBytes kept, std::span<const Bytes> out) {
  const size_t peer = 1 - channel_.self();
  channel_.use_few_slots();
  const auto half = [&](auto bytes, size_t step, size_t which) {
    return Extent{0, bytes.size()}.chunk(step, 2 * chunk_size_).share(which, 2).of(bytes.data());
  };
  const auto put = [](ConstBytes part, std::byte* buffer) { cpu::copy(part.data(), buffer, part.size()); };
  const auto take = [](const std::byte* buffer, Bytes part) { cpu::copy(buffer, part.data(), part.size()); };
  const auto keep = [&](size_t step, size_t which) {
    put(half(kept, step, which), half(out[channel_.self()], step, which).data());
  };
  const size_t count = Extent{0, std::max(sent.size(), out[peer].size())}.chunk_count(2 * chunk_size_);
  for (size_t step = 0; step < count + 2; ++step) {
    if (step < count) {
      put(half(sent, step, 0), channel_.acquire(step));
      channel_.publish(step);
      keep(step, 0);
    }
    if (step >= 1 && step <= count) {
      std::byte* borrowed = channel_.await(peer, step - 1);
      const Bytes taken = half(out[peer], step - 1, 0);
      const ConstBytes answer = half(sent, step - 1, 1);
      for (size_t block = 0; block * kBlock < std::max(taken.size(), answer.size()); ++block) {
        take(borrowed + block * kBlock, chunk_of(taken, block, kBlock));
        put(chunk_of(answer, block, kBlock), borrowed + block * kBlock);
      }
      channel_.release(peer, step - 1);
      keep(step - 1, 1);
    }
    if (step >= 2) take(channel_.acquire(step - 2), half(out[peer], step - 2, 1));
  }
  const size_t done = std::min(kept.size(), count * 2 * chunk_size_);
  put(kept.subspan(done), out[channel_.self()].data() + done);
}

void ShmBackend::alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) {
  channel_.next_operation();
  const size_t self = channel_.self();
  if (out.size() == 2 && std::min(in[1 - self].size(), out[1 - self].size()) >= kSmallestSwap) {
    return swap(in[1 - self], in[self], out);
  }
  const auto send = [&](size_t step) {
    stage_parts(step, in, {}, /*own_too=*/false);
    const ConstBytes own = chunk_of(in[self], step, part_size_);
    cpu::copy(own.data(), chunk_of(out[self], step, part_size_).data(), own.size());
  };
  const auto receive = [&](size_t step) {
    channel_.for_each_peer([&](size_t peer) {
      const Bytes part = chunk_of(out[peer], step, part_size_);
      if (part.empty()) return;
      cpu::copy(channel_.await(peer, step) + self * part_size_, part.data(), part.size());
      channel_.release(peer, step);
    });
  };
  pipeline(std::max(longest(in).chunk_count(part_size_), longest(out).chunk_count(part_size_)), send,
           receive);
}

void ShmBackend::allgather(ConstBytes in, std::span<const Bytes> out) {
  channel_.next_operation(longest(out).size);
  if (out.size() == 2 && std::min(out[0].size(), out[1].size()) >= kSmallestSwap) return swap(in, in, out);
  const auto send = [&](size_t step) {
    const ConstBytes chunk = chunk_of(in, step, chunk_size_);
    if (chunk.empty()) return;
    cpu::copy(chunk.data(), channel_.acquire(step), chunk.size());
    channel_.publish(step);
    cpu::copy(chunk.data(), chunk_of(out[channel_.self()], step, chunk_size_).data(), chunk.size());
  };
  const auto receive = [&](size_t step) {
    channel_.for_each_peer([&](size_t peer) {
      const Bytes chunk = chunk_of(out[peer], step, chunk_size_);
      if (chunk.empty()) return;
      cpu::copy(channel_.await(peer, step), chunk.data(), chunk.size());
      channel_.release(peer, step);
    });
  };
  pipeline(longest(out).chunk_count(chunk_size_), send, receive);
}

void ShmBackend::broadcast(std::span<const Piece> pieces, int root) {
  const PieceStream stream(pieces);
  channel_.next_operation(stream.whole().size);
  const auto sender = static_cast<size_t>(root);
  for (size_t step = 0; step < stream.whole().chunk_count(chunk_size_); ++step) {
    const Extent chunk = stream.whole().chunk(step, chunk_size_);
    if (channel_.self() == sender) {
      stage(step, stream, chunk, {});
      stream.for_each(chunk, [](Piece part, size_t) { cpu::copy(part.in, part.out, part.size); });
    } else {
      std::byte* buffer = channel_.await(sender, step);
      workers_.spread(chunk, [&](Extent share) {
        for (size_t index = 0; index < share.chunk_count(kBlock); ++index) {
          const Extent block = share.chunk(index, kBlock);
          std::byte* staged = buffer + (block.offset - chunk.offset);
          unstage(staged, stream, block);
          if (channel_.size() == 2) make_dirty({staged, block.size});
        }
      });
      channel_.release(sender, step);
    }
  }
}

}  // namespace hvd::ops::shm
