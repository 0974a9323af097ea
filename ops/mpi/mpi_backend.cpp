#include "ops/mpi/mpi_backend.h"

#include "ops/cpu/zero_blocks.h"
#include "ops/mpi/binomial_tree.h"
#include "ops/mpi/int8_allreduce.h"
#include "ops/mpi/widening.h"

namespace hvd::ops::mpi {
namespace {

/// Up to this size latency dominates, so an all-reduce sends more bytes in order to need fewer rounds.
constexpr size_t kSmall = size_t{8} << 10;
/// How many peers a rank exchanges small messages with at once.
constexpr size_t kFan = 8;

}  // namespace

MpiBackend::MpiBackend(Context& context, std::vector<int> ranks, size_t hosts)
    : context_(context),
      pipelining_(context.pipelining),
      ranks_(std::move(ranks)),
      self_(std::ranges::find(ranks_, context.comm.rank) - ranks_.begin()),
      hosts_(hosts),
      sources_(ranks_.size()) {
  if (hosts >= kManyHosts) bruck_.emplace(context, ranks_, self_);
  const bool wants_library = context.library_use == LibraryUse::kAlways ||
                             (context.library_use == LibraryUse::kOnManyHosts && bruck_);
  if (wants_library && LibraryCollectives::can_join(context, ranks_))
    library_.emplace(context, ranks_, self_);
}

/// Open MPI has good non-blocking algorithms only for an all-reduce, unless the site has put UCC or HCOLL in
/// their place. In its allgather and reducescatter a member sends to every other, and its broadcast has the
/// root send everything log2(N) times.
bool MpiBackend::trusts_library() const {
  return library_ &&
         (context_.library_use == LibraryUse::kAlways || context_.comm.library->flavor() != Flavor::kOpenMpi);
}

bool MpiBackend::library_broadcasts(size_t size) const {
  return library_ && (size <= kFewBytes || trusts_library());
}

ConstBytes MpiBackend::message_for(ConstBytes data, std::byte* spare) const {
  return hosts_ > 1 ? cpu::drop_zero_blocks(data, spare) : data;
}

template <class Visit>
void MpiBackend::for_each_peer(const Visit& visit) const {
  for (size_t distance = 1; distance < ranks_.size(); ++distance) visit((self_ + distance) % ranks_.size());
}

void MpiBackend::allreduce(std::span<const Piece> pieces, const Reduction& reduction) {
  const PieceStream stream(pieces);
  if (bruck_ && should_widen(reduction, stream.whole().size))
    return allreduce_widened(*this, pieces, reduction);
  Stages none;
  allreduce(stream, reduction, none);
}

void MpiBackend::allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) {
  if (hosts_ == 1) return Backend::allreduce_int8(pieces, reduction);
  Stages none;
  Int8Allreduce(context_, ranks_, hosts_, pieces, reduction.dtype).run(reduction, none);
}

Pace MpiBackend::allreduce_pace(const Reduction& reduction) const {
  if (library_reduces(reduction)) return library_->pace();
  return bruck_ ? bruck_->pace()
                : Pace{pipelining_.part_size(ranks_.size()) * ranks_.size(), 2 * pipelining_.lag};
}

void MpiBackend::allreduce(const PieceStream& stream, const Reduction& reduction, Stages& stages) {
  const size_t size = stream.whole().size;
  if (size == 0) return;
  if (library_reduces(reduction)) return library_->allreduce(stream, reduction, stages);
  if (size <= kSmall && (ranks_.size() <= kFan || can_reduce_in_stages(reduction))) {
    stages.before(0);
    ranks_.size() <= kFan ? allreduce_small(stream, reduction) : allreduce_by_tree(stream, reduction);
    return stages.after(0);
  }
  bruck_ ? bruck_->allreduce(stream, reduction, stages) : allreduce_pairwise(stream, reduction, stages);
}

/// A reduce-scatter and then an allgather, segment by segment: each member reduces its share and sends the
/// result to all. So a member sends less than twice the tensor's size.
void MpiBackend::allreduce_pairwise(const PieceStream& stream, const Reduction& reduction, Stages& stages) {
  const size_t members = ranks_.size();
  const Extent whole = stream.whole();
  const size_t part = pipelining_.part_size(members);
  Window window(context_, part * members);
  const auto extent = [&](size_t index) { return whole.chunk(index, part * members); };
  const auto share = [&](size_t index, size_t member) {
    return Extent{0, extent(index).size}.share(member, members);
  };

  const auto send_shares = [&](size_t index) {
    stages.before(index);
    Segment& segment = window[index];
    segment.in = input_block(stream, extent(index), reduction, segment.spare);
    for_each_peer([&](size_t peer) {
      segment.transfers.receive_restoring_zeros(ranks_[peer], Tag::kScatter,
                                                {segment.inbox + peer * part, share(index, self_).size});
      segment.transfers.send(ranks_[peer], Tag::kScatter,
                             message_for(share(index, peer).of(segment.in), segment.outbox + peer * part));
    });
  };
  const auto reduce_share = [&](size_t index) {
    Segment& segment = window.settled(index);
    segment.out = output_block(stream, extent(index), segment.spare);
    const Bytes own = share(index, self_).of(segment.out);
    for_each_peer([&](size_t peer) { sources_[peer] = segment.inbox + peer * part; });
    sources_[self_] = segment.in + share(index, self_).offset;
    cpu::reduce(reduction, sources_, 0, own.data(), own.size());
    const ConstBytes message = message_for(own, segment.outbox);
    for_each_peer([&](size_t peer) {
      segment.transfers.receive_restoring_zeros(ranks_[peer], Tag::kGather,
                                                share(index, peer).of(segment.out));
      segment.transfers.send(ranks_[peer], Tag::kGather, message);
    });
  };
  const auto finish = [&](size_t index) {
    copy_from_block(window.settled(index).out, stream, extent(index));
    stages.after(index);
  };
  pipeline(pipelining_.lag, whole.chunk_count(part * members), send_shares, reduce_share, finish);
}

/// Every member gets everything, in one round.
void MpiBackend::allreduce_small(const PieceStream& stream, const Reduction& reduction) {
  const Extent whole = stream.whole();
  Window window(context_, kSmall * kFan);
  Segment& segment = window[0];
  sources_[self_] = input_block(stream, whole, reduction, segment.spare);
  for_each_peer([&](size_t peer) {
    sources_[peer] = segment.inbox + peer * kSmall;
    segment.transfers.receive(ranks_[peer], Tag::kScatter, {segment.inbox + peer * kSmall, whole.size});
    segment.transfers.send(ranks_[peer], Tag::kScatter, {sources_[self_], whole.size});
  });
  window.settled(0);
  stream.for_each(whole,
                  [&](Piece part, size_t at) { cpu::reduce(reduction, sources_, at, part.out, part.size); });
}

/// Groups of `kFan` members reduce into their first, and so on up, in a logarithmic number of rounds.
void MpiBackend::allreduce_by_tree(const PieceStream& stream, const Reduction& reduction) {
  const Extent whole = stream.whole();
  {
    Window window(context_, kSmall * kFan);
    Segment& segment = window[0];
    const std::byte* total = input_block(stream, whole, reduction, segment.spare);
    for (size_t stride = 1; stride < ranks_.size(); stride *= kFan) {
      if (const size_t place = self_ % (stride * kFan); place != 0) {
        segment.transfers.send(ranks_[self_ - place], Tag::kScatter, {total, whole.size});
        break;
      }
      std::vector<const std::byte*> sources = {total};
      for (size_t peer = self_ + stride; peer < std::min(ranks_.size(), self_ + stride * kFan);
           peer += stride) {
        std::byte* block = segment.inbox + sources.size() * kSmall;
        segment.transfers.receive(ranks_[peer], Tag::kScatter, {block, whole.size});
        sources.push_back(block);
      }
      if (sources.size() == 1) continue;
      window.settled(0);
      const bool is_last = stride * kFan >= ranks_.size();
      cpu::reduce(is_last ? reduction : Reduction{reduction.dtype, reduction.combine}, sources, 0,
                  segment.spare, whole.size);
      total = segment.spare;
    }
    window.settled(0);
    if (self_ == 0) copy_from_block(total, stream, whole);
  }
  Stages none;
  broadcast_by_tree(PieceStream(stream.results(whole)), 0, none);
}

void MpiBackend::broadcast(std::span<const Piece> pieces, int root) {
  Stages none;
  broadcast(PieceStream(pieces), static_cast<size_t>(root), none);
}

Pace MpiBackend::broadcast_pace(size_t size) const {
  return library_broadcasts(size) ? library_->pace() : Pace{pipelining_.message_size, 2 * pipelining_.lag};
}

void MpiBackend::broadcast(const PieceStream& stream, size_t root, Stages& stages) {
  library_broadcasts(stream.whole().size) ? library_->broadcast(stream, root, stages)
                                          : broadcast_by_tree(stream, root, stages);
}

/// Segments flow down a tree. A long stream takes a chain, in which no member sends a byte twice.
void MpiBackend::broadcast_by_tree(const PieceStream& stream, size_t root, Stages& stages) {
  const size_t members = ranks_.size();
  const size_t count = stream.whole().chunk_count(pipelining_.message_size);
  const size_t fan = stream.whole().size <= kSmall ? kFan : count >= members ? 1 : 2;
  const size_t place = (self_ + members - root) % members;
  const auto rank_at = [&](size_t position) { return ranks_[(position + root) % members]; };
  const auto extent = [&](size_t index) { return stream.whole().chunk(index, pipelining_.message_size); };
  Window window(context_, pipelining_.message_size);

  const auto receive = [&](size_t index) {
    stages.before(index);
    Segment& segment = window[index];
    if (place == 0) {
      segment.in = input_block(stream, extent(index), {}, segment.spare);
    } else {
      segment.in = segment.out = output_block(stream, extent(index), segment.spare);
      segment.transfers.receive(rank_at((place - 1) / fan), Tag::kGather, {segment.out, extent(index).size});
    }
  };
  const auto pass_on = [&](size_t index) {
    Segment& segment = window.settled(index);
    for (size_t child = place * fan + 1; child <= place * fan + fan && child < members; ++child) {
      segment.transfers.send(rank_at(child), Tag::kGather, {segment.in, extent(index).size});
    }
  };
  const auto finish = [&](size_t index) {
    copy_from_block(window.settled(index).in, stream, extent(index));
    stages.after(index);
  };
  pipeline(pipelining_.lag, count, receive, pass_on, finish);
}

void MpiBackend::reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) {
  if (trusts_library() && library_reduces(reduction)) return library_->reducescatter(in, out, reduction);
  if (!bruck_) return reducescatter_pairwise(in, out, reduction);
  should_widen(reduction, total_size(in)) ? reducescatter_widened(*this, in, out, reduction)
                                          : bruck_->reducescatter(in, out, reduction);
}

void MpiBackend::reducescatter_pairwise(std::span<const ConstBytes> in, Bytes out,
                                        const Reduction& reduction) {
  const size_t part = pipelining_.part_size(ranks_.size());
  Window window(context_, part * ranks_.size());
  const auto prescaled = [&](size_t index, size_t member) {
    const ConstBytes chunk = chunk_of(in[member], index, part);
    if (reduction.prescale == 1.0) return chunk;
    std::byte* block = window[index].spare + member * part;
    cpu::scale(reduction.dtype, chunk.data(), block, chunk.size(), reduction.prescale);
    return ConstBytes(block, chunk.size());
  };
  const auto exchange = [&](size_t index) {
    Segment& segment = window[index];
    for_each_peer([&](size_t peer) {
      segment.transfers.receive_restoring_zeros(
          ranks_[peer], Tag::kScatter, {segment.inbox + peer * part, chunk_of(out, index, part).size()});
      segment.transfers.send(ranks_[peer], Tag::kScatter,
                             message_for(prescaled(index, peer), segment.outbox + peer * part));
    });
  };
  const auto reduce = [&](size_t index) {
    const Segment& segment = window.settled(index);
    for_each_peer([&](size_t peer) { sources_[peer] = segment.inbox + peer * part; });
    sources_[self_] = prescaled(index, self_).data();
    const Bytes own = chunk_of(out, index, part);
    cpu::reduce(reduction, sources_, 0, own.data(), own.size());
  };
  pipeline(pipelining_.lag, longest(in).chunk_count(part), exchange, reduce);
}

void MpiBackend::allgather(ConstBytes in, std::span<const Bytes> out) {
  if (trusts_library() && LibraryCollectives::can_gather(out)) return library_->allgather(in, out);
  bruck_ ? bruck_->allgather(in, out) : alltoall(std::vector(ranks_.size(), in), out);
}

void MpiBackend::alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) {
  bruck_ ? bruck_->alltoall_uniform(in, out) : alltoall(in, out);
}

void MpiBackend::gather(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) {
  hosts_ >= kManyHosts ? BinomialTree(context_, ranks_, root).gather(in[root], out) : alltoall(in, out);
}

void MpiBackend::scatter(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) {
  hosts_ >= kManyHosts ? BinomialTree(context_, ranks_, root).scatter(in, out[root]) : alltoall(in, out);
}

void MpiBackend::alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) {
  Window window(context_, 0);
  const auto exchange = [&](size_t index) {
    for_each_peer([&](size_t peer) {
      window[index].transfers.receive(ranks_[peer], Tag::kScatter,
                                      chunk_of(out[peer], index, pipelining_.message_size));
      window[index].transfers.send(ranks_[peer], Tag::kScatter,
                                   chunk_of(in[peer], index, pipelining_.message_size));
    });
    const ConstBytes own = chunk_of(in[self_], index, pipelining_.message_size);
    cpu::copy(own.data(), chunk_of(out[self_], index, pipelining_.message_size).data(), own.size());
  };
  const size_t count = std::max(longest(in).chunk_count(pipelining_.message_size),
                                longest(out).chunk_count(pipelining_.message_size));
  pipeline(pipelining_.lag, count, exchange, [&](size_t index) { window.settled(index); });
}

}  // namespace hvd::ops::mpi
