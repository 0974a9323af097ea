#include "core/pmi/world.h"

#include <unistd.h>

#include <cstdlib>

#include "core/pmi/mpi_settings.h"
#include "core/transport/start_watch.h"
#include "ops/base/processes.h"
#include "ops/base/thread.h"
#include "ops/mpi/call_guard.h"
#include "ops/mpi/process.h"

namespace hvd::core::pmi {
namespace {

/// Never destroyed: the other ranks take the end of its connection for this rank's death.
std::atomic<Client*> world_client = nullptr;
pid_t world_process = 0;
Duration exit_warning_time{};
std::atomic<bool> is_exiting = false;

using ops::mpi::CallGuard;

/// The last resort for a thread that waits inside MPI for a dead rank, as in MPI_Init. The server stands in
/// for a launcher, and that would end the process too.
void exit_if_stuck_in_mpi(const Error& loss) {
  constexpr int kLooks = 25;
  // A transfer notices the loss only at its next check, and may get stuck until then.
  for (int look = 0, stuck = 0; stuck < kLooks; ++look) {
    const uint64_t returned = CallGuard::returned_count();
    std::this_thread::sleep_for(kCheckInterval);
    stuck = CallGuard::is_in_call() && CallGuard::returned_count() == returned ? stuck + 1 : 0;
    if (stuck == 0 && look > kLooks) return;
  }
  stderr_sink()(LogLevel::kFatal, cat(loss.what(), " MPI still waits for it, and cannot be interrupted."));
  std::_Exit(EXIT_FAILURE);
}

/// The application may be waiting for the dead rank elsewhere, as in mpi4py, and so never see the error.
void on_loss(const Error& loss) {
  exit_if_stuck_in_mpi(loss);
  if (world() != nullptr && !is_exiting) stderr_sink()(LogLevel::kError, loss.what());
}

/// The others may be waiting for this rank in another library, such as Gloo, until its process has ended.
void warn_if_exit_takes_long() {
  if (getpid() != world_process) return;
  is_exiting = true;
  if (exit_warning_time == Duration()) return;
  ops::start_thread("hvd-exit", [] {
    std::this_thread::sleep_for(exit_warning_time);
    stderr_sink()(
        LogLevel::kWarning,
        cat("rank ", world()->member().rank, " has finished, and has waited ", in_seconds(exit_warning_time),
            " for the other ranks to exit. If they wait for it in another library, they will hang."));
  }).detach();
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
  client->set_on_loss(on_loss);
  // A wait in MPI_Init cannot be given up, so all ranks first show that they have a library.
  client->barrier(options.start_timeout, interrupt);
  Client* const world = world_client = client.release();
  world_process = getpid();
  std::atexit(name_loss_if_mpi_exits);
  // MPI_Finalize would hang for good if a rank died meanwhile, and no launcher waits for it.
  ops::mpi::replace_finalize([world] { world->barrier(Duration::max(), {}); });
  CallGuard::enable();
  const MpiSettings settings(*world);
  const StartWatch watch(launch, options);
  ops::mpi::Library& library = ops::mpi::start(launch.mpi, options.mpi_threads_disable, interrupt);
  // Exit handlers run in reverse order, so this one comes before MPI's, which waits.
  exit_warning_time = options.log_level <= LogLevel::kWarning ? options.stall_warning : Duration();
  std::atexit(warn_if_exit_takes_long);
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
  auto client = Client::join(*launch.rendezvous,
                             {launch.rank, launch.size, cat(ops::container_identity()), launch.depth,
                              always_starts_mpi(options.backend) || launch.comm},
                             options.start_timeout, interrupt);
  if (!client->needs_mpi()) return client->job_name();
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
