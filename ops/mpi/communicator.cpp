#include "ops/mpi/communicator.h"

#include "ops/base/error.h"
#include "ops/cpu/zero_blocks.h"

namespace hvd::ops::mpi {

Communicator Communicator::duplicate(Library& library, Comm parent, const Waiter& waiter) {
  auto* copy = new Comm;  // Leaked if the wait is given up, as in `allgather`.
  const Transfer transfer = library.duplicate(parent, *copy);
  waiter.poll_until([&] { return library.test(transfer); });
  const Comm handle = *std::unique_ptr<Comm>(copy);
  library.return_errors(handle);
  return {&library, handle, library.rank(handle), library.size(handle)};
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
