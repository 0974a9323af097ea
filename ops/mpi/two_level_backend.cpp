#include "ops/mpi/two_level_backend.h"

#include <bit>
#include <cmath>

#include "ops/cpu/kernels.h"
#include "ops/mpi/int8_allreduce.h"
#include "ops/residual.h"

namespace hvd::ops {
namespace {

/// Below this size, the network's latency matters and the number of bytes does not.
constexpr size_t kFewBytes = size_t{64} << 10;
/// The most that a host's leader holds of a reducescatter or an allgather at a time.
constexpr size_t kStepBytes = size_t{4} << 20;

RankSet union_of(const std::vector<RankSet>& sets) {
  RankSet all;
  for (const RankSet& set : sets) all.add(set);
  return all;
}

/// One step's chunks of the members' buffers, laid out host after host in one block.
class Layout {
 public:
  template <class Buffers>
  Layout(const std::vector<RankSet>& hosts, const RankSet& members, const Buffers& buffers, size_t step,
         size_t length)
      : of_member_(buffers.size()) {
    size_t end = 0;
    for (const RankSet& host : hosts) {
      const size_t start = end;
      host.for_each([&](int rank) {
        const auto member = static_cast<size_t>(members.position_of(rank));
        of_member_[member] = {end, chunk_of(buffers[member], step, length).size()};
        end = of_member_[member].end();
      });
      of_host_.push_back({start, end - start});
    }
  }

  Extent of_member(size_t member) const { return of_member_[member]; }
  Extent of_host(size_t host) const { return of_host_[host]; }

  template <class Span>
  std::vector<Span> by_host(std::byte* block) const {
    std::vector<Span> spans;
    for (const Extent extent : of_host_) spans.push_back(extent.of(block));
    return spans;
  }

 private:
  std::vector<Extent> of_member_;
  std::vector<Extent> of_host_;
};

size_t step_length(size_t members) { return std::max<size_t>(kStepBytes / members / 64 * 64, 4096); }

void share(Backend& local, Bytes data) {
  const Piece piece{data.data(), data.data(), data.size()};
  local.broadcast({&piece, 1}, 0);
}

}  // namespace

TwoLevelBackend::TwoLevelBackend(mpi::Context& context, std::vector<RankSet> hosts,
                                 std::unique_ptr<Backend> local)
    : context_(context),
      hosts_(std::move(hosts)),
      members_(union_of(hosts_)),
      local_(std::move(local)),
      flat_(context, members_.to_vector()),
      between_(context, leaders()) {
  while (!hosts_[own_host_].contains(context.comm.rank)) ++own_host_;
}

std::vector<int> TwoLevelBackend::leaders() const {
  std::vector<int> ranks;
  for (const RankSet& host : hosts_) ranks.push_back(host.first());
  return ranks;
}

/// A host's partial result travels in the tensor's dtype. That would make a narrow integer's average wrong,
/// and rounds a 16-bit float once more, which is accepted only where it saves time.
bool TwoLevelBackend::should_stay_flat(const Reduction& reduction, size_t size) const {
  return !can_reduce_in_stages(reduction) && (is_integer(reduction.dtype) || size <= kFewBytes);
}

TwoLevelBackend::Levels TwoLevelBackend::levels_of(const Reduction& reduction) const {
  Levels levels{{reduction.dtype, reduction.combine, reduction.prescale}, reduction};
  levels.between.prescale = 1.0;
  const bool shrinks = reduction.divisor > 1 || std::abs(reduction.postscale) < 1.0;
  if (real_part(reduction.dtype) == DType::kFloat16 && reduction.combine == Combine::kSum && shrinks) {
    // A host's sum could overflow although the average does not. A power of two scales exactly.
    const auto most = static_cast<unsigned>(std::ranges::max(hosts_, {}, &RankSet::size).size());
    levels.within.postscale = 1.0 / std::bit_ceil(most);
    levels.between.postscale *= std::bit_ceil(most);
  }
  return levels;
}

mpi::Stages TwoLevelBackend::local_stages(const PieceStream& stream, const Reduction& within) const {
  return {.before = [this, &stream,
                     &within](Extent segment) { local_->allreduce(stream.slice(segment), within); },
          .after = [this, &stream](Extent segment) { local_->broadcast(stream.results(segment), 0); }};
}

void TwoLevelBackend::allreduce(std::span<const Piece> pieces, const Reduction& reduction) {
  const PieceStream stream(pieces);
  if (should_stay_flat(reduction, stream.whole().size)) return flat_.allreduce(pieces, reduction);
  const Levels levels = levels_of(reduction);
  const mpi::Stages stages = local_stages(stream, levels.within);
  if (!is_leader()) return between_.follow_allreduce(stream.whole(), stages);
  const std::vector<Piece> partial = stream.results(stream.whole());
  between_.allreduce(PieceStream(partial), levels.between, stages);
}

/// Only the leaders round, so only they have residuals.
void TwoLevelBackend::allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) {
  const std::vector<Piece> plain(pieces.begin(), pieces.end());
  const PieceStream stream(plain);
  const Levels levels = levels_of(reduction);
  const mpi::Stages stages = local_stages(stream, levels.within);
  std::vector<Int8Piece> partial(pieces.begin(), pieces.end());
  for (Int8Piece& piece : partial) {
    piece.in = piece.out;
    if (!is_leader() && piece.residual != nullptr) piece.residual->clear();
  }
  const std::vector<int> ranks = leaders();
  mpi::Int8Allreduce between(context_, ranks, partial, reduction.dtype);
  is_leader() ? between.run(levels.between, stages) : between.follow(stages);
}

/// On the root's host, the root itself sends to the other hosts in place of the leader, which saves a copy.
void TwoLevelBackend::broadcast(std::span<const Piece> pieces, int root) {
  const PieceStream stream(pieces);
  const int root_rank = members_.to_vector()[root];
  size_t root_host = 0;
  while (!hosts_[root_host].contains(root_rank)) ++root_host;
  std::vector<int> senders = leaders();
  senders[root_host] = root_rank;
  const int local_root = hosts_[own_host_].position_of(senders[own_host_]);
  const auto pass_on = [&](Extent segment) { local_->broadcast(stream.results(segment), local_root); };
  if (senders[own_host_] != context_.comm.rank) return between_.follow_broadcast(stream.whole(), pass_on);
  mpi::MpiBackend(context_, std::move(senders)).broadcast(stream, root_host, pass_on);
}

void TwoLevelBackend::reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) {
  if (should_stay_flat(reduction, longest(in).size * in.size()))
    return flat_.reducescatter(in, out, reduction);
  const Levels levels = levels_of(reduction);
  const size_t length = step_length(in.size());
  const Buffer block(std::min(length, longest(in).size) * in.size());
  std::vector<Piece> pieces(in.size());
  for (size_t step = 0; step < longest(in).chunk_count(length); ++step) {
    const Layout layout(hosts_, members_, in, step, length);
    for (size_t member = 0; member < in.size(); ++member) {
      const Extent place = layout.of_member(member);
      pieces[member] = {chunk_of(in[member], step, length).data(), block.data() + place.offset, place.size};
    }
    local_->allreduce(pieces, levels.within);
    const Bytes of_this_host = layout.of_host(own_host_).of(block.data());
    if (is_leader())
      between_.reducescatter(layout.by_host<ConstBytes>(block.data()), of_this_host, levels.between);
    share(*local_, of_this_host);
    const Bytes own = layout.of_member(members_.position_of(context_.comm.rank)).of(block.data());
    cpu::copy(own.data(), chunk_of(out, step, length).data(), own.size());
  }
}

void TwoLevelBackend::allgather(ConstBytes in, std::span<const Bytes> out) {
  const size_t length = step_length(out.size());
  const Buffer block(std::min(length, longest(out).size) * out.size());
  for (size_t step = 0; step < longest(out).chunk_count(length); ++step) {
    const Layout layout(hosts_, members_, out, step, length);
    std::vector<Bytes> neighbours;
    hosts_[own_host_].for_each([&](int rank) {
      neighbours.push_back(layout.of_member(members_.position_of(rank)).of(block.data()));
    });
    local_->allgather(chunk_of(in, step, length), neighbours);
    if (is_leader())
      between_.allgather(layout.of_host(own_host_).of(block.data()), layout.by_host<Bytes>(block.data()));
    std::vector<Piece> pieces;
    for (size_t member = 0; member < out.size(); ++member) {
      const Extent place = layout.of_member(member);
      pieces.push_back({block.data() + place.offset, chunk_of(out[member], step, length).data(), place.size});
    }
    local_->broadcast(pieces, 0);
  }
}

/// Each byte has one destination, so it crosses the wire once as it is.
void TwoLevelBackend::alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) {
  flat_.alltoall(in, out);
}

}  // namespace hvd::ops
