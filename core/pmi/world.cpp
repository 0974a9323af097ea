#include "core/pmi/world.h"

#include <unistd.h>

#include <cstdlib>

#include "core/pmi/mpi_settings.h"
#include "core/transport/start_watch.h"
#include "ops/base/processes.h"
#include "ops/mpi/call_guard.h"
#include "ops/mpi/process.h"

namespace hvd::core::pmi {
namespace {

/// Never destroyed: the other ranks take the end of its connection for this rank's death.
std::atomic<Client*> world_client = nullptr;
pid_t world_process = 0;

using ops::mpi::CallGuard;

/// The last resort for a thread that waits inside MPI for a dead rank, as in MPI_Init.
void exit_if_stuck_in_mpi(const Error& loss, bool may_exit) {
  constexpr int kLooks = 25;
  // A transfer notices the loss only at its next check, and may get stuck until then.
  for (int look = 0, stuck = 0; stuck < kLooks; ++look) {
    const uint64_t returned = CallGuard::returned_count();
    std::this_thread::sleep_for(kCheckInterval);
    stuck = CallGuard::is_in_call() && CallGuard::returned_count() == returned ? stuck + 1 : 0;
    if (stuck == 0 && look > kLooks) return;
  }
  stderr_sink()(LogLevel::kFatal, cat(loss.what(), " MPI still waits for it, and cannot be interrupted."));
  if (may_exit) std::_Exit(EXIT_FAILURE);
}

/// MPICH calls exit() at some errors of the network, with a message that names no rank.
void name_loss_if_mpi_exits() {
  if (world() == nullptr || !CallGuard::is_in_call() || getpid() != world_process) return;
  if (const auto loss = world()->await_loss(std::chrono::seconds(1)))
    stderr_sink()(LogLevel::kFatal, loss->what());
}

void start_mpi(std::unique_ptr<Client> client, const Launch& launch, const Options& options,
               const Check& interrupt) {
  if (ops::mpi::load(launch.mpi).is_initialized()) {
    fail(ErrorCode::kUnsupported, "MPI has already started in this process, as a job of its own, because ",
         name_of(launch.launcher), " tells it of no other ranks. Call init() before importing mpi4py.MPI.");
  }
  client->set_on_loss(
      [may_exit = options.may_exit](const Error& loss) { exit_if_stuck_in_mpi(loss, may_exit); });
  // A wait in MPI_Init cannot be given up, so all ranks first show that they have a library.
  client->barrier(interrupt);
  Client* const world = world_client = client.release();
  world_process = getpid();
  std::atexit(name_loss_if_mpi_exits);
  // MPI_Finalize would hang for good if a rank died meanwhile, and no launcher waits for it.
  ops::mpi::replace_finalize([world] { world->barrier({}); });
  CallGuard::enable();
  const MpiSettings settings(*world);
  const StartWatch watch(launch, options);
  ops::mpi::Library& library = ops::mpi::start(launch.mpi, options.mpi_threads_disable, interrupt);
  // MPICH raises a network's errors on the predefined communicators, where they would abort the process.
  library.return_errors(library.world());
  library.return_errors(library.self());
}

}  // namespace

std::optional<std::string> meet(const Launch& launch, const Options& options, const Check& interrupt) {
  if (world() != nullptr) {
    check_world();
    if (world()->member().rank != launch.rank || world()->member().size != launch.size) {
      fail(ErrorCode::kUnsupported, "this process has started MPI as rank ", world()->member().rank, " of ",
           world()->member().size, ", and cannot start it again as rank ", launch.rank, " of ", launch.size,
           ". Start new processes for the new job.");
    }
    return std::nullopt;
  }
  if (!launch.rendezvous || launch.rendezvous->address.empty()) {
    fail(ErrorCode::kInvalidArgument, name_of(launch.launcher),
         " did not set MASTER_ADDR. Set it to the name or address of rank 0's host.");
  }
  auto client = Client::join(*launch.rendezvous, {launch.rank, launch.size, cat(ops::container_identity())},
                             options.start_timeout, interrupt);
  const bool is_shared_memory_enough =
      options.backend == BackendChoice::kAuto || options.backend == BackendChoice::kSharedMemory;
  if (client->host_count() == 1 && is_shared_memory_enough && !launch.comm) return client->job_name();
  start_mpi(std::move(client), launch, options, interrupt);
  return std::nullopt;
}

Client* world() { return world_client; }

bool has_lost_rank() { return world() != nullptr && world()->has_lost_rank(); }

void check_world(Duration patience) {
  if (world() == nullptr || (patience == Duration() && !has_lost_rank())) return;
  const std::optional<Error> loss = world()->await_loss(patience);
  if (!loss) return;
  ops::mpi::mark_broken();
  throw Error(*loss);
}

}  // namespace hvd::core::pmi
