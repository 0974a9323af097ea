#include "core/pmi/world.h"

#include <dlfcn.h>

#include <cstdlib>

#include "core/transport/start_watch.h"
#include "ops/base/processes.h"
#include "ops/mpi/process.h"

namespace hvd::core::pmi {
namespace {

/// Never destroyed: the other ranks take the end of its connection for this rank's death.
std::atomic<Client*> world_client = nullptr;

/// Sets variables for as long as it lives. Children must not inherit PMI's, which would make them look like
/// the ranks of an MPI launcher.
class TemporaryVariables {
 public:
  explicit TemporaryVariables(const std::map<std::string, std::string>& values) {
    for (const auto& [name, value] : values) earlier_[name] = environment(name.c_str());
    assign(values);
  }
  TemporaryVariables(const TemporaryVariables&) = delete;
  TemporaryVariables& operator=(const TemporaryVariables&) = delete;
  ~TemporaryVariables() { assign(earlier_); }

 private:
  static void assign(const std::map<std::string, std::string>& values) {
    for (const auto& [name, value] : values) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe): MPI can be told in no other way.
      value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
    }
  }

  std::map<std::string, std::string> earlier_;
};

std::map<std::string, std::string> variables_for_mpi(const Client& client) {
  std::map<std::string, std::string> variables{{"PMI_FD", cat(client.mpi_descriptor())},
                                               {"PMI_RANK", cat(client.member().rank)},
                                               {"PMI_SIZE", cat(client.member().size)},
                                               // An outer launcher, such as srun, may have left others.
                                               {"PMI_PORT", ""},
                                               {"MPI_LOCALNRANKS", ""},
                                               {"MPI_LOCALRANKID", ""},
                                               {"MPIR_CVAR_PMI_VERSION", "1"}};
  const auto suggest = [&](const char* name, const std::string& value) {
    if (environment(name).empty()) variables[name] = value;
  };
  // Left to itself, MPI may pick an interface that leads to no other host, such as Docker's bridge.
  suggest("FI_TCP_IFACE", client.interface());
  if (dlsym(RTLD_DEFAULT, "fi_getinfo") != nullptr) {
    // Over UCX, MPICH crashes in a send to a rank that has died. Over libfabric it returns an error.
    suggest("MPIR_CVAR_CH4_NETMOD", "ofi");
    // MPICH would rank these obsolete providers above libfabric's faster one for TCP.
    suggest("FI_PROVIDER", "^sockets,udp");
  }
  return variables;
}

void start_mpi(std::unique_ptr<Client> client, const Launch& launch, const Options& options,
               const Check& interrupt) {
  if (ops::mpi::load(launch.mpi).is_initialized()) {
    fail(ErrorCode::kUnsupported, "MPI has already started in this process, as a job of its own, because ",
         name_of(launch.launcher), " tells it of no other ranks. Call init() before importing mpi4py.MPI.");
  }
  // A wait in MPI_Init cannot be given up, so all ranks first show that they have a library.
  client->barrier(interrupt);
  Client* const world = world_client = client.release();
  const TemporaryVariables variables(variables_for_mpi(*world));
  // MPI_Finalize would hang for good if a rank died meanwhile, and no launcher waits for it.
  ops::mpi::replace_finalize([world] { world->barrier({}); });
  const StartWatch watch(launch, options, [world] { return world->await_loss({}); });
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
