#include "ops/mpi/two_level_backend.h"

#include <bit>

#include "ops/cpu/tree_reduction.h"
#include "ops/mpi/binomial_tree.h"
#include "ops/mpi/int8_allreduce.h"
#include "ops/mpi/widening.h"
#include "ops/residual.h"

namespace hvd::ops {
namespace {

/// The most that a member holds of a reducescatter, an allgather or an alltoall at a time.
constexpr size_t kStepBytes = size_t{4} << 20;
/// Each rail has connections and buffers of its own, and this many cores fill any link.
constexpr size_t kMostRails = 8;
/// A rail with less to send would add more in messages than it saves in work.
constexpr size_t kShortestStripe = size_t{256} << 10;

/// Cuts `block` into `count` parts of `size` bytes.
template <class Span>
std::vector<Span> equal_parts(std::byte* block, size_t count, size_t size) {
  std::vector<Span> parts(count);
  for (size_t part = 0; part < count; ++part) parts[part] = {block + part * size, size};
  return parts;
}

/// Turns a matrix of cells of `cell` bytes about its diagonal.
void transpose_cells(const std::byte* in, std::byte* out, size_t rows, size_t columns, size_t cell) {
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column)
      cpu::copy(in + (row * columns + column) * cell, out + (column * rows + row) * cell, cell);
  }
}

}  // namespace

/// A stream that is cut into a stripe for each rail, and each stripe into segments.
class TwoLevelBackend::Stripes {
 public:
  Stripes(std::span<const Piece> pieces, size_t rails, mpi::Pace pace)
      : stream_(pieces), rails_(rails), pace_(pace) {}

  size_t rails() const { return rails_; }
  /// A rail's stripe, in place on the outputs.
  std::vector<Piece> results(size_t rail) const { return stream_.results(stripe(rail)); }
  std::vector<Piece> results(size_t rail, size_t segment) const {
    return stream_.results(extent(rail, segment));
  }

  /// That segment of all stripes, one after the other.
  std::vector<Piece> slice(size_t segment) const {
    std::vector<Piece> parts;
    for (size_t rail = 0; rail < rails_; ++rail)
      stream_.for_each(extent(rail, segment), [&](Piece part, size_t) { parts.push_back(part); });
    return parts;
  }

  /// Whether that segment lies within one piece on every rail, so that `slice` has one for each.
  bool is_contiguous(size_t segment) const {
    return extent(rails_ - 1, segment).size > 0 && slice(segment).size() == rails_;
  }

  mpi::Stages stages(mpi::Stages::Work before, mpi::Stages::Work after) const {
    return {stripe(0).chunk_count(pace_.length), pace_.depth, std::move(before), std::move(after)};
  }

 private:
  Extent stripe(size_t rail) const { return stream_.whole().share(rail, rails_); }
  Extent extent(size_t rail, size_t segment) const { return stripe(rail).chunk(segment, pace_.length); }

  PieceStream stream_;
  size_t rails_;
  mpi::Pace pace_;
};

TwoLevelBackend::TwoLevelBackend(mpi::Context& context, const std::vector<RankSet>& hosts,
                                 std::unique_ptr<Backend> local)
    : context_(context),
      hosts_(hosts, context.comm.rank),
      rails_(std::min(hosts_.fewest(), kMostRails)),
      local_(std::move(local)),
      flat_(context, hosts_.sorted_ranks(), hosts.size()),
      between_(context, hosts_.rail(hosts_.local_position() < rails_ ? hosts_.local_position() : 0),
               hosts.size()) {}

/// On few hosts with few members each, their own integers are fewer bytes than a widened sum for each host.
bool TwoLevelBackend::should_stay_flat(const Reduction& reduction, size_t size) const {
  return !has_many_hosts() && size > mpi::kFewBytes && is_integer(reduction.dtype) &&
         cpu::TreeReduction(reduction).partial_size(1) >= std::max<size_t>(hosts_.most(), 2);
}

TwoLevelBackend::Levels TwoLevelBackend::levels_of(const Reduction& reduction) const {
  Levels levels{{reduction.dtype, reduction.combine, reduction.prescale}, reduction};
  levels.between.prescale = 1.0;
  if (may_overflow_in_stages(reduction)) {
    // A power of two scales exactly.
    const auto factor = static_cast<double>(std::bit_ceil(hosts_.most()));
    levels.within.postscale = 1.0 / factor;
    levels.between.postscale *= factor;
  }
  return levels;
}

size_t TwoLevelBackend::rails_for(size_t size) const {
  return std::clamp<size_t>(size / kShortestStripe, 1, rails_);
}

/// MPI moves a rank's data only while that rank calls it. Otherwise two hosts could each have one rail's
/// member wait in shared memory for another rail's, which waits for the data of the one that waits on the
/// other host.
Waiter::Progress TwoLevelBackend::keep_mpi_moving(size_t rails) const {
  return {*context_.waiter, rails > 1 && hosts_.local_position() < rails ? &context_.progress : nullptr};
}

void TwoLevelBackend::reduce_within(const Stripes& stripes, size_t segment, const Reduction& within) {
  const std::vector<Piece> pieces = stripes.slice(segment);
  if (stripes.rails() < hosts_.local_size() || !stripes.is_contiguous(segment))
    return local_->allreduce(pieces, within);
  std::vector<ConstBytes> parts(pieces.size());
  std::ranges::transform(pieces, parts.begin(), [](Piece piece) { return ConstBytes(piece.in, piece.size); });
  const Piece own = pieces[hosts_.local_position()];
  local_->reducescatter(parts, {own.out, own.size}, within);
}

void TwoLevelBackend::share_within(const Stripes& stripes, size_t segment) {
  if (stripes.rails() < hosts_.local_size() || !stripes.is_contiguous(segment)) {
    for (size_t rail = 0; rail < stripes.rails(); ++rail)
      local_->broadcast(stripes.results(rail, segment), static_cast<int>(rail));
    return;
  }
  std::vector<Bytes> parts;
  for (const Piece piece : stripes.slice(segment)) parts.emplace_back(piece.out, piece.size);
  local_->allgather(parts[hosts_.local_position()], parts);
}

void TwoLevelBackend::share_within(Bytes block, size_t rails) {
  const std::array pieces{Piece{block.data(), block.data(), block.size()}};
  share_within(Stripes(pieces, rails, {block.size(), 0}), 0);
}

void TwoLevelBackend::allreduce(std::span<const Piece> pieces, const Reduction& reduction) {
  const size_t size = PieceStream(pieces).whole().size;
  if (should_stay_flat(reduction, size)) return flat_.allreduce(pieces, reduction);
  if (mpi::should_widen(reduction, size)) return mpi::allreduce_widened(*this, pieces, reduction);
  const Levels levels = levels_of(reduction);
  const Stripes stripes(pieces, rails_for(size), between_.allreduce_pace(levels.between));
  const Waiter::Progress progress = keep_mpi_moving(stripes.rails());
  mpi::Stages stages = stripes.stages([&](size_t segment) { reduce_within(stripes, segment, levels.within); },
                                      [&](size_t segment) { share_within(stripes, segment); });
  if (hosts_.local_position() < stripes.rails())
    between_.allreduce(PieceStream(stripes.results(hosts_.local_position())), levels.between, stages);
  stages.finish();
}

/// Only the leaders round, so only they have residuals.
void TwoLevelBackend::allreduce_int8(std::span<const Int8Piece> pieces, const Reduction& reduction) {
  const std::vector<Piece> plain(pieces.begin(), pieces.end());
  const PieceStream stream(plain);
  const Levels levels = levels_of(reduction);
  const bool is_leader = hosts_.local_position() == 0;
  std::vector<Int8Piece> partial(pieces.begin(), pieces.end());
  for (Int8Piece& piece : partial) {
    piece.in = piece.out;
    if (!is_leader && piece.residual != nullptr) piece.residual->clear();
  }
  const std::vector<int> leaders = hosts_.rail(0);
  mpi::Int8Allreduce between(context_, leaders, hosts_.count(), partial, reduction.dtype);
  mpi::Stages stages =
      between.stages([&](Extent segment) { local_->allreduce(stream.slice(segment), levels.within); },
                     [&](Extent segment) { local_->broadcast(stream.results(segment), 0); });
  if (is_leader) between.run(levels.between, stages);
  stages.finish();
}

void TwoLevelBackend::broadcast(std::span<const Piece> pieces, int root) {
  const size_t root_place = hosts_.place_of(root);
  const size_t root_host = hosts_.host_at(root_place);
  const auto local_root = static_cast<int>(root_place - hosts_.places_of(root_host).offset);
  const bool is_source = root_host == hosts_.own_host();
  const size_t size = PieceStream(pieces).whole().size;
  // On few hosts there is little to pass on, and more rails only add waits in shared memory.
  const Stripes stripes(pieces, has_many_hosts() ? rails_for(size) : 1, between_.broadcast_pace(size));
  const Waiter::Progress progress = keep_mpi_moving(stripes.rails());
  mpi::Stages stages = stripes.stages(
      [&](size_t segment) {
        if (is_source) local_->broadcast(stripes.slice(segment), local_root);
      },
      [&](size_t segment) {
        if (!is_source) share_within(stripes, segment);
      });
  if (hosts_.local_position() < stripes.rails())
    between_.broadcast(PieceStream(stripes.results(hosts_.local_position())), root_host, stages);
  stages.finish();
}

/// Each rail reduces its share of every host's parts.
void TwoLevelBackend::reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) {
  const size_t size = mpi::total_size(in);
  if (should_stay_flat(reduction, size)) return flat_.reducescatter(in, out, reduction);
  if (mpi::should_widen(reduction, size)) return mpi::reducescatter_widened(*this, in, out, reduction);
  const Levels levels = levels_of(reduction);
  const std::vector<ConstBytes> arranged = hosts_.arrange(in);
  const mpi::Steps<ConstBytes> steps(arranged, kStepBytes);
  const Buffer block(steps.block_size());
  const size_t rails = rails_for(block.size());
  const Waiter::Progress progress = keep_mpi_moving(rails);
  std::vector<Piece> pieces(in.size());
  std::vector<ConstBytes> shares(hosts_.count());
  for (size_t step = 0; step < steps.count(); ++step) {
    const mpi::Layout layout = steps.layout(step);
    const auto share_of = [&](size_t host) {
      return hosts_.extent_of(host, layout).share(hosts_.local_position(), rails).of(block.data());
    };
    for (size_t place = 0; place < in.size(); ++place)
      pieces[place] = {steps.part(arranged[place], step).data(), block.data() + layout[place].offset,
                       layout[place].size};
    local_->allreduce(pieces, levels.within);
    if (hosts_.local_position() < rails) {
      for (size_t host = 0; host < shares.size(); ++host) shares[host] = share_of(host);
      between_.reducescatter(shares, share_of(hosts_.own_host()), levels.between);
    }
    share_within(hosts_.extent_of(hosts_.own_host(), layout).of(block.data()), rails);
    const Piece own = pieces[hosts_.own_place()];
    cpu::copy(own.out, steps.part(out, step).data(), own.size);
  }
}

/// Each rail gathers its share of every host's parts.
void TwoLevelBackend::allgather(ConstBytes in, std::span<const Bytes> out) {
  const std::vector<Bytes> arranged = hosts_.arrange(out);
  const mpi::Steps<Bytes> steps(arranged, kStepBytes);
  const Buffer block(steps.block_size());
  const size_t rails = rails_for(block.size());
  const Waiter::Progress progress = keep_mpi_moving(rails);
  std::vector<Piece> pieces(out.size());
  std::vector<Bytes> parts(out.size());
  std::vector<Bytes> shares(hosts_.count());
  for (size_t step = 0; step < steps.count(); ++step) {
    const mpi::Layout layout = steps.layout(step);
    const auto share_of = [&](size_t host, size_t rail) {
      return hosts_.extent_of(host, layout).share(rail, rails);
    };
    for (size_t place = 0; place < out.size(); ++place) {
      parts[place] = layout[place].of(block.data());
      pieces[place] = {parts[place].data(), steps.part(arranged[place], step).data(), parts[place].size()};
    }
    local_->allgather(steps.part(in, step), hosts_.places_of(hosts_.own_host()).of(parts.data()));
    if (hosts_.local_position() < rails) {
      for (size_t host = 0; host < shares.size(); ++host)
        shares[host] = share_of(host, hosts_.local_position()).of(block.data());
      between_.allgather(shares[hosts_.own_host()], shares);
    }
    const PieceStream stream(pieces);
    for (size_t rail = 0; rail < rails; ++rail) {
      std::vector<Piece> gathered;
      for (size_t host = 0; host < shares.size(); ++host)
        stream.for_each(share_of(host, rail), [&](Piece part, size_t) { gathered.push_back(part); });
      local_->broadcast(gathered, static_cast<int>(rail));
    }
  }
}

/// Each byte has one destination, so it crosses the wire once as it is.
void TwoLevelBackend::alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) {
  flat_.alltoall(in, out);
}

/// The leaders exchange all that their hosts have for each other. So that every cell has a fixed position,
/// parts are padded to the longest, and hosts to the largest.
void TwoLevelBackend::alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) {
  const size_t most = hosts_.most();
  const size_t size = longest(in).size;
  if (size == 0) return;
  if (!has_many_hosts() && size * in.size() > mpi::kFewBytes) return alltoall(in, out);
  const size_t cell = std::clamp<size_t>(kStepBytes / (hosts_.count() * most * most) / 64 * 64,
                                         std::min<size_t>(size, 64), size);
  const size_t row = hosts_.count() * most * cell;
  const bool is_leader = hosts_.local_position() == 0;
  std::vector<std::byte> own(row);
  std::vector<std::byte> by_member(is_leader ? most * row : 0);
  std::vector<std::byte> by_host(by_member.size());
  const auto for_each_cell = [&](const auto& parts, size_t step, const auto& visit) {
    for (size_t host = 0; host < hosts_.count(); ++host) {
      std::byte* next = own.data() + host * most * cell;
      const Extent places = hosts_.places_of(host);
      for (const auto part : places.of(parts.data()))
        visit(chunk_of(part, step, cell), std::exchange(next, next + cell));
    }
  };
  std::vector<Bytes> own_row(hosts_.local_size());
  own_row[0] = own;
  const std::vector<Bytes> rows = equal_parts<Bytes>(by_member.data(), own_row.size(), is_leader ? row : 0);
  for (size_t step = 0; step < Extent{0, size}.chunk_count(cell); ++step) {
    for_each_cell(hosts_.arrange(in), step,
                  [](ConstBytes part, std::byte* to) { cpu::copy(part.data(), to, part.size()); });
    local_->gather(std::vector<ConstBytes>(own_row.begin(), own_row.end()), rows, 0);
    if (is_leader) {
      // From [sender][host][receiver] to [host][receiver][sender], and after the exchange to
      // [receiver][host][sender].
      transpose_cells(by_member.data(), by_host.data(), most, hosts_.count() * most, cell);
      between_.alltoall_uniform(equal_parts<ConstBytes>(by_host.data(), hosts_.count(), most * most * cell),
                                equal_parts<Bytes>(by_member.data(), hosts_.count(), most * most * cell));
      transpose_cells(by_member.data(), by_host.data(), hosts_.count(), most, most * cell);
    }
    local_->scatter(equal_parts<ConstBytes>(by_host.data(), own_row.size(), is_leader ? row : 0), own_row, 0);
    for_each_cell(hosts_.arrange(out), step,
                  [](Bytes part, const std::byte* from) { cpu::copy(from, part.data(), part.size()); });
  }
}

void TwoLevelBackend::gather(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) {
  if (!has_many_hosts()) return alltoall(in, out);
  mpi::BinomialTree(context_, hosts_.ranks(), hosts_.place_of(root)).gather(in[root], hosts_.arrange(out));
}

void TwoLevelBackend::scatter(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) {
  if (!has_many_hosts()) return alltoall(in, out);
  mpi::BinomialTree(context_, hosts_.ranks(), hosts_.place_of(root)).scatter(hosts_.arrange(in), out[root]);
}

}  // namespace hvd::ops
