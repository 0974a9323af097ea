#include "ops/mpi/communicator.h"

#include <future>
#include <numeric>

#include "ops/base/error.h"
#include "ops/base/thread.h"
#include "ops/cpu/zero_blocks.h"

namespace hvd::ops::mpi {
namespace {

/// Up to this many ranks, the start uses MPI's own allgather, as all releases of hvdcpp do. For more it must
/// not, because Open MPI's would connect every rank with every other.
constexpr int kMostInFullMesh = 8;

/// Bruck's allgather among `ranks`. `records` has one of equal size for each, and starts with that of `self`.
/// It ends with the others' in the order in which they follow that member.
void allgather_rotated(const Communicator& comm, std::span<const int> ranks, size_t self, Bytes records,
                       const Waiter& waiter) {
  const size_t members = ranks.size();
  const size_t record = records.size() / members;
  Transfers transfers(comm);
  for (size_t distance = 1; distance < members; distance *= 2) {
    const size_t size = std::min(distance, members - distance) * record;
    transfers.receive(ranks[(self + distance) % members], Tag::kGather,
                      records.subspan(distance * record, size));
    transfers.send(ranks[(self + members - distance) % members], Tag::kGather, records.first(size));
    transfers.wait(waiter);
  }
}

}  // namespace

Communicator Communicator::duplicate(Library& library, Comm parent, const Waiter& waiter) {
  auto* copy = new Comm;  // Leaked if the wait is given up, as in `allgather`.
  const Transfer transfer = library.duplicate(parent, *copy);
  waiter.poll_until([&] { return library.test(transfer); });
  const Comm handle = *std::unique_ptr<Comm>(copy);
  library.return_errors(handle);
  return {&library, handle, library.rank(handle), library.size(handle)};
}

void Communicator::allgather(ConstBytes own, Bytes all, const Waiter& waiter) const {
  // Leaked if the wait is given up: a collective cannot be cancelled, and may still write.
  auto* memory = new std::vector<std::byte>(own.size() + all.size());
  std::ranges::copy(own, memory->begin());
  if (size <= kMostInFullMesh) {
    const Transfer transfer =
        library->allgather(handle, Bytes(*memory).first(own.size()), Bytes(*memory).subspan(own.size()));
    waiter.poll_until([&] { return library->test(transfer); });
    std::ranges::copy(Bytes(*memory).subspan(own.size()), all.begin());
  } else {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    const Bytes records = Bytes(*memory).first(all.size());
    allgather_rotated(*this, ranks, rank, records, waiter);
    std::ranges::rotate_copy(records, records.end() - rank * std::ssize(own), all.begin());
  }
  delete memory;
}

Comm Subcommunicators::make(const Communicator& parent, std::span<const int> ranks, const Waiter& waiter) {
  // MPI spins in that call until all members have come, so they meet first.
  std::vector<std::byte> unused(ranks.size());
  allgather_rotated(parent, ranks, std::ranges::find(ranks, parent.rank) - ranks.begin(), unused, waiter);
  std::packaged_task<Comm()> task([parent, ranks = std::vector(ranks.begin(), ranks.end())] {
    return parent.library->subset(parent.handle, ranks);
  });
  std::future<Comm> made = task.get_future();
  start_thread("hvd-mpi-comm", std::move(task)).detach();
  waiter.poll_until([&] { return made.wait_for(Duration()) == std::future_status::ready; });
  library_ = parent.library;
  library_->return_errors(held_.emplace_back(made.get()));
  return held_.back();
}

void Subcommunicators::free(Comm comm) noexcept try {
  if (std::erase(held_, comm) > 0) library_->free(comm);
} catch (const Error&) {
  return;  // The next transfer reports an MPI that has failed.
}

bool Transfers::try_to_finish(Pending& pending) const try {
  if (pending.failure) std::rethrow_exception(pending.failure);
  if (pending.to_restore.empty()) return comm_.library->test(pending.transfer);
  const std::optional<size_t> length = comm_.library->test_receive(pending.transfer);
  if (length) cpu::restore_zero_blocks(pending.to_restore, *length);
  return length.has_value();
} catch (const Error&) {
  pending.failure = std::current_exception();
  throw;
}

}  // namespace hvd::ops::mpi
