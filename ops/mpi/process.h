#pragma once

#include <functional>
#include <memory>

#include "ops/base/waiter.h"
#include "ops/mpi/loader.h"

/// MPI's life in this process. It can be initialised only once, so it outlives every runtime.
namespace hvd::ops::mpi {

/// Loads MPI and initialises it, unless the application has. What is initialised here is finalised at exit,
/// but only at a successful one: otherwise the others may be waiting for this rank, and it would hang.
/// Returns once the last runtime's `finish_in_background` is done.
/// `disables_threads`: the application promises not to call MPI while the runtime may.
Library& start(const Expectation& expected, bool disables_threads, const Check& interrupt);

/// The right to run collectives over MPI, which one runtime at a time has. It ends with its last copy. Only
/// its holder calls `set_shutdown` and `finish_in_background`.
using Lease = std::shared_ptr<void>;
/// Null while another runtime of this process holds it.
Lease try_lease();

/// What ends the runtime that is using MPI, should the application finalise MPI first. May be empty.
void set_shutdown(std::function<void()> shut_down);

/// Sets what is called with the exit code when the process exits, before it waits for the other ranks.
void set_on_exit(std::function<void(int)> on_exit);

/// Sets what a successful exit calls in place of MPI_Finalize. It may throw. Call it before `start`.
void replace_finalize(std::function<void()> finalize);

/// Calls `step` on a thread of its own until it returns true, sleeping in between. MPI is finalised only
/// after.
void finish_in_background(std::function<bool()> step);

/// Removes the names of MPICH's shared memory, which a job that is killed would leave behind. Every rank of
/// the world must have initialised MPI, and so mapped it.
void unlink_shared_files();

/// A transfer was given up halfway, so MPI must be neither used again nor finalised.
void mark_broken();

}  // namespace hvd::ops::mpi
