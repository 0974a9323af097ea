#include "ops/mpi/library_collectives.h"

#include <bit>
#include <mutex>

#include "ops/cpu/checksum.h"
#include "ops/cpu/tree_reduction.h"
#include "ops/mpi/blocks.h"

namespace hvd::ops::mpi {
namespace {

constexpr size_t kLibraryDepth = 1;
/// From 512 KiB on, MPICH's reduce-scatter has each member send to every other.
constexpr size_t kReducescatterStep = size_t{384} << 10;

/// The dtype as which MPI reduces it, if it can. MPI has no portable 16-bit floats, its minimum and maximum
/// may drop a NaN, and some releases saturate sums of 8 or 16 bits, or compare unsigned integers as signed
/// ones.
std::optional<DType> library_dtype(const Reduction& reduction) {
  if (!can_reduce_in_stages(reduction)) return std::nullopt;
  if (is_bitwise(reduction.combine)) return DType::kUInt8;
  const DType real = real_part(reduction.dtype);
  if (real == DType::kInt32 || real == DType::kInt64) return real;
  const bool is_real_product = reduction.combine == Combine::kProduct && real == reduction.dtype;
  if (size_of(real) < 4 || (reduction.combine != Combine::kSum && !is_real_product)) return std::nullopt;
  return real == DType::kUInt32 ? DType::kInt32 : real == DType::kUInt64 ? DType::kInt64 : real;
}

bool is_everyone(const Context& context, std::span<const int> ranks) {
  return std::ssize(ranks) == context.comm.size && std::ranges::is_sorted(ranks);
}

void keep_for_good(Buffer memory) {
  static std::mutex mutex;
  static auto* const kKept = new std::vector<Buffer>;
  const std::scoped_lock lock(mutex);
  kKept->push_back(std::move(memory));
}

}  // namespace

LibraryCollectives::~LibraryCollectives() {
  if (comm_) context_.subcommunicators.free(*comm_);
}

bool LibraryCollectives::can_join(const Context& context, std::span<const int> ranks) {
  return context.has_threads || is_everyone(context, ranks);
}

bool LibraryCollectives::can_reduce(const Reduction& reduction) {
  return library_dtype(reduction).has_value();
}

/// Intel MPI's allgather all but hangs if one part is much shorter than another.
bool LibraryCollectives::can_gather(std::span<const Bytes> parts) {
  return 2 * std::ranges::min(parts, {}, [](Bytes part) { return part.size(); }).size() >=
         longest(parts).size;
}

/// Long enough for the library to pick its algorithms for large messages.
Pace LibraryCollectives::pace() const {
  return {std::clamp(ranks_.size() * (size_t{128} << 10), size_t{1} << 20, size_t{8} << 20), kLibraryDepth};
}

/// MPI starts a collective's next round only when it is asked, so this polls more often than for one message.
void LibraryCollectives::wait(Transfer transfer) const {
  context_.waiter->poll_until([&] { return library().test(transfer); }, /*rounds=*/8);
}

template <class Start, class Finish>
void LibraryCollectives::run(size_t count, size_t length, const Start& start, const Finish& finish) {
  if (count == 0) return;
  if (!comm_) {
    comm_ = is_everyone(context_, ranks_)
                ? context_.comm.handle
                : context_.subcommunicators.make(context_.comm, ranks_, *context_.waiter);
  }
  // The outbox holds two ints or a checksum for each member.
  Window window(context_, {std::max(length, sizeof(uint64_t) * ranks_.size()), kLibraryDepth});
  std::array<Transfer, kLibraryDepth + 1> started{};
  try {
    pipeline(
        kLibraryDepth, count,
        [&](size_t index) { started[index % started.size()] = start(index, window[index], *comm_); },
        [&](size_t index) {
          wait(started[index % started.size()]);
          finish(index, window[index]);
        });
  } catch (...) {
    keep_for_good(std::exchange(context_.scratch, {}));
    throw;
  }
}

/// An MPI may add floats in another order on each member, or keep another NaN. So the first member's checksum
/// goes down a binomial tree, while each member tells its parent its own. A parent sends the right result to
/// a child whose checksum differs.
void LibraryCollectives::make_equal(Bytes result, Segment& segment) const {
  const auto checksums = std::span(reinterpret_cast<uint64_t*>(segment.outbox), ranks_.size());
  const auto checksum_of = [&](size_t member) {
    return std::as_writable_bytes(checksums.subspan(member, 1));
  };
  const size_t to_parent = self_ == 0 ? ranks_.size() : self_ & -self_;
  const auto for_each_child = [&](const auto& visit) {
    for (size_t distance = std::bit_floor(to_parent - 1); distance > 0; distance /= 2) {
      if (self_ + distance < ranks_.size()) visit(self_ + distance);
    }
  };
  Transfers& transfers = segment.transfers;
  checksums[self_] =
      cpu::checksum({.data = result.data(), .dtype = DType::kUInt8, .shape = {std::ssize(result)}});
  if (self_ != 0) {
    const int parent = ranks_[self_ - to_parent];
    transfers.send(parent, Tag::kScatter, checksum_of(self_));
    transfers.receive(parent, Tag::kGather, checksum_of(0));
    transfers.wait(*context_.waiter);
    if (checksums[self_] != checksums[0]) transfers.receive(parent, Tag::kGather, result);
  }
  for_each_child([&](size_t child) {
    transfers.send(ranks_[child], Tag::kGather, checksum_of(0));
    transfers.receive(ranks_[child], Tag::kScatter, checksum_of(child));
  });
  transfers.wait(*context_.waiter);
  for_each_child([&](size_t child) {
    if (checksums[child] != checksums[0]) transfers.send(ranks_[child], Tag::kGather, result);
  });
  transfers.wait(*context_.waiter);
}

void LibraryCollectives::allreduce(const PieceStream& stream, const Reduction& reduction, Stages& stages) {
  const size_t length = pace().length;
  const DType dtype = library_dtype(reduction).value();
  const auto extent = [&](size_t index) { return stream.whole().chunk(index, length); };
  const auto start = [&](size_t index, const Segment& segment, Comm comm) {
    stages.before(index);
    copy_to_block(stream, extent(index), reduction, segment.spare);
    // Not in place, for which Open MPI has only its slowest algorithm.
    return library().allreduce(comm, {segment.spare, extent(index).size}, {segment.inbox, extent(index).size},
                               dtype, reduction.combine);
  };
  const auto finish = [&](size_t index, Segment& segment) {
    if (!is_integer(dtype)) make_equal({segment.inbox, extent(index).size}, segment);
    const cpu::TreeReduction partials(reduction);
    stream.for_each(extent(index),
                    [&](Piece part, size_t at) { partials.finish(segment.inbox + at, part.out, part.size); });
    stages.after(index);
  };
  run(stream.whole().chunk_count(length), extent(0).size, start, finish);
}

void LibraryCollectives::broadcast(const PieceStream& stream, size_t root, Stages& stages) {
  const size_t length = pace().length;
  const auto extent = [&](size_t index) { return stream.whole().chunk(index, length); };
  const auto start = [&](size_t index, const Segment& segment, Comm comm) {
    stages.before(index);
    if (self_ == root) copy_to_block(stream, extent(index), {}, segment.inbox);
    return library().broadcast(comm, {segment.inbox, extent(index).size}, static_cast<int>(root));
  };
  const auto finish = [&](size_t index, const Segment& segment) {
    copy_from_block(segment.inbox, stream, extent(index));
    stages.after(index);
  };
  run(stream.whole().chunk_count(length), extent(0).size, start, finish);
}

void LibraryCollectives::reducescatter(std::span<const ConstBytes> in, Bytes out,
                                       const Reduction& reduction) {
  const DType dtype = library_dtype(reduction).value();
  const Steps steps(in, context_.library_use == LibraryUse::kAlways ? pace().length : kReducescatterStep);
  const auto start = [&](size_t step, const Segment& segment, Comm comm) {
    const Layout layout = steps.layout(step);
    int* counts = reinterpret_cast<int*>(segment.outbox);
    for (size_t member = 0; member < in.size(); ++member)
      counts[member] = static_cast<int>(layout[member].size / size_of(dtype));
    steps.pack(step, reduction, segment.spare);
    return library().reducescatter(comm, {segment.spare, layout.size()}, {segment.inbox, layout[self_].size},
                                   counts, dtype, reduction.combine);
  };
  const auto finish = [&](size_t step, const Segment& segment) {
    const Bytes result = steps.part(out, step);
    cpu::TreeReduction(reduction).finish(segment.inbox, result.data(), result.size());
  };
  run(steps.count(), steps.block_size(), start, finish);
}

void LibraryCollectives::allgather(ConstBytes in, std::span<const Bytes> out) {
  const Steps steps(out, pace().length);
  const auto start = [&](size_t step, const Segment& segment, Comm comm) {
    const Layout layout = steps.layout(step);
    const Bytes own{segment.spare, layout[self_].size};
    const Bytes all{segment.inbox, layout.size()};
    cpu::copy(steps.part(in, step).data(), own.data(), own.size());
    if (are_even(out)) return library().allgather(comm, own, all);
    int* sizes = reinterpret_cast<int*>(segment.outbox);
    int* offsets = sizes + out.size();
    for (size_t member = 0; member < out.size(); ++member) {
      sizes[member] = static_cast<int>(layout[member].size);
      offsets[member] = static_cast<int>(layout[member].offset);
    }
    return library().allgatherv(comm, own, all, sizes, offsets);
  };
  const auto finish = [&](size_t step, const Segment& segment) { steps.unpack(step, segment.inbox); };
  run(steps.count(), steps.block_size(), start, finish);
}

}  // namespace hvd::ops::mpi
