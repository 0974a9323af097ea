#include "ops/mpi/communicator.h"

namespace hvd::ops::mpi {

Communicator Communicator::duplicate(Library& library, Comm parent, const Waiter& waiter) {
  auto* copy = new Comm;  // Leaked if the wait is given up, as in `allgather`.
  const Transfer transfer = library.duplicate(parent, *copy);
  waiter.poll_until([&] { return library.test(transfer); });
  const Comm handle = *std::unique_ptr<Comm>(copy);
  library.return_errors(handle);
  return {&library, handle, library.rank(handle), library.size(handle)};
}

}  // namespace hvd::ops::mpi
