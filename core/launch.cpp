#include "core/launch.h"

#include <algorithm>
#include <array>

#include "core/options.h"
#include "ops/base/file.h"
#include "ops/base/unix_socket.h"

namespace hvd::core {
namespace {

using ops::mpi::Flavor;

bool is_set(const char* name) { return !environment(name).empty(); }

int count_in(const char* name) {
  if (!is_set(name)) fail(ErrorCode::kInvalidArgument, "the launcher did not set ", name, ". Use hvdrun.");
  return static_cast<int>(number_from_environment(name, 0, 1e9));
}

/// A short name that follows from the values of these variables; empty if none of them is set.
std::string job_from(std::initializer_list<const char*> names) {
  if (std::ranges::none_of(names, is_set)) return "";
  std::string values;
  for (const char* name : names) values += environment(name) + "\n";
  return cat(std::hash<std::string>()(values));
}

std::string assignment_of(const char* name) { return cat(name, "=", environment(name)); }

Launch read_launch(Launcher launcher, const char* rank, const char* size, int local_size, std::string job) {
  Launch launch{launcher, count_in(rank), count_in(size), local_size, std::move(job)};
  // A nested hvdrun passes on the outer job's rank, but gives its own job another id.
  launch.inherited_variable = assignment_of(launcher == Launcher::kHvdrun ? "HVDCPP_JOB_ID" : rank);
  if (launch.rank < launch.size) return launch;
  fail(ErrorCode::kInvalidArgument, rank, " is ", launch.rank, ", but ", size, " is only ", launch.size,
       ". Leave both to the launcher.");
}

/// Whether srun started this process. A batch script has most of Slurm's variables too, and the shell of
/// salloc counts as a step, with a reserved number.
bool is_slurm_task() {
  return is_set("SLURM_STEP_NUM_TASKS") &&
         std::strtoull(environment("SLURM_STEP_ID").c_str(), nullptr, 10) < 0xfffffff0;
}

/// Scripts set a rank or a size of -1 to say that they are not distributed.
bool has_scheduler_variables() {
  return std::ranges::all_of(
      std::array{"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"},
      [](const char* name) { return is_set(name) && !environment(name).starts_with('-'); });
}

Launch read_scheduler_launch() {
  if (environment("WORLD_SIZE") == "1") return {};
  return read_launch(Launcher::kScheduler, "RANK", "WORLD_SIZE", Launch::kUnknown,
                     job_from({"MASTER_ADDR", "MASTER_PORT", "HVDCPP_PMI_PORT"}));
}

pmi::Rendezvous rendezvous_from_environment(const Launch& launch) {
  // Some schedulers give rank 0 "localhost" and the others its real name, so that name proves nothing.
  const bool is_local = environment("MASTER_ADDR").starts_with("127.") &&
                        (launch.local_size == Launch::kUnknown || launch.local_size == launch.size);
  const auto port_in = [](const char* name) {
    return static_cast<int>(number_from_environment(name, 0, UINT16_MAX));
  };
  // torchrun gives all ranks its --rdzv-id, so one that cannot be guessed serves as a secret too.
  return {.address = environment("MASTER_ADDR"),
          .master_port = port_in("MASTER_PORT"),
          .port = port_in("HVDCPP_PMI_PORT"),
          .secret = environment("HVDCPP_JOB_SECRET") + environment("TORCHELASTIC_RUN_ID"),
          .is_local = is_local};
}

/// Launchers nest and their variables are inherited, so the one that tends to be innermost comes first.
Launch detect_launcher() {
  if (is_set("HVDCPP_JOB_ID")) {
    return read_launch(Launcher::kHvdrun, "HOROVOD_RANK", "HOROVOD_SIZE", count_in("HOROVOD_LOCAL_SIZE"),
                       job_from({"HVDCPP_JOB_ID"}));
  }
  if (is_set("TORCHELASTIC_RUN_ID")) {
    // The run id is often just "none", but no two jobs can share the port.
    return read_launch(
        Launcher::kTorchrun, "RANK", "WORLD_SIZE", count_in("LOCAL_WORLD_SIZE"),
        job_from({"TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"}));
  }
  if (has_scheduler_variables() && is_set("HVDCPP_PMI_PORT")) return read_scheduler_launch();
  if (is_set("OMPI_COMM_WORLD_SIZE")) {
    return read_launch(Launcher::kOpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                       count_in("OMPI_COMM_WORLD_LOCAL_SIZE"),
                       job_from({"PMIX_NAMESPACE", "PMIX_SERVER_URI2"}));
  }
  if (is_set("MPI_LOCALNRANKS") && is_set("PMI_SIZE")) {
    const auto daemon = ops::mpi::find_daemon();
    std::error_code unreadable;
    const std::string pid_namespace = std::filesystem::read_symlink("/proc/self/ns/pid", unreadable);
    return read_launch(Launcher::kHydra, "PMI_RANK", "PMI_SIZE", count_in("MPI_LOCALNRANKS"),
                       daemon ? cat("hydra.", daemon->pid, ".", pid_namespace) : "");
  }
  if (is_slurm_task()) {
    // srun often starts another launcher on each host, and then counts those and not the ranks.
    if (has_scheduler_variables() && environment("WORLD_SIZE") != "1" &&
        environment("WORLD_SIZE") != environment("SLURM_STEP_NUM_TASKS")) {
      return read_scheduler_launch();
    }
    const bool is_one_host = environment("SLURM_STEP_NUM_NODES") == "1";
    return read_launch(Launcher::kSlurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
                       is_one_host ? count_in("SLURM_STEP_NUM_TASKS") : Launch::kUnknown,
                       job_from({"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"}));
  }
  if (is_set("PMI_SIZE"))
    return read_launch(Launcher::kOtherMpi, "PMI_RANK", "PMI_SIZE", Launch::kUnknown, "");
  if (is_set("PMIX_RANK") || is_set("PMI_RANK")) {
    return {.launcher = Launcher::kOtherMpi,
            .size = Launch::kUnknown,
            .local_size = Launch::kUnknown,
            .inherited_variable = assignment_of(is_set("PMIX_RANK") ? "PMIX_RANK" : "PMI_RANK")};
  }
  return has_scheduler_variables() ? read_scheduler_launch() : Launch();
}

ops::mpi::Expectation expected_mpi() {
  if (is_set("OMPI_COMM_WORLD_SIZE")) return {Flavor::kOpenMpi, /*is_guess=*/false};
  if (is_set("MPI_LOCALNRANKS")) return {Flavor::kMpich, /*is_guess=*/false};
  if (is_set("PMIX_RANK")) return {Flavor::kOpenMpi};
  if (is_set("PMI_RANK")) return {Flavor::kMpich};
  return {};
}

}  // namespace

std::string_view name_of(Launcher launcher) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"no launcher", "hvdrun", "torchrun", "Open MPI's mpirun",
                                       "MPICH's mpiexec", "srun", "the launcher", "the scheduler"});
  return kNames.at(static_cast<size_t>(launcher));
}

Launch Launch::from_environment() {
  Launch launch = detect_launcher();
  launch.mpi = expected_mpi();
  const bool starts_no_mpi =
      launch.launcher == Launcher::kTorchrun || launch.launcher == Launcher::kScheduler;
  if (starts_no_mpi && launch.size > 1) launch.meet_at(rendezvous_from_environment(launch));
  return launch;
}

void Launch::meet_at(pmi::Rendezvous place) {
  rendezvous = std::move(place);
  mpi = {Flavor::kMpich, /*is_guess=*/false, /*is_own_server=*/true};  // Open MPI speaks only PMIx.
}

void Launch::check_subset(int world_rank, int world_size) const {
  const RankSet listed(subset);
  if (listed.size() == std::ssize(subset) && listed.contains(world_rank) &&
      listed.without(RankSet::range(0, world_size)).empty()) {
    return;
  }
  fail(ErrorCode::kInvalidArgument, "init: comm is ", bracketed(subset),
       ", but it must list different ranks from 0 to ", world_size - 1, ", and this one (", world_rank,
       ") among them. Give each rank a list that holds it.");
}

Launch Launch::narrowed() const {
  if (subset.empty()) return *this;
  check_subset(rank, size);
  const auto count = static_cast<int>(subset.size());
  return {.launcher = launcher,
          .rank = static_cast<int>(std::ranges::find(subset, rank) - subset.begin()),
          .size = count,
          .local_size = count,
          .job = cat(job, ".", std::hash<std::string>()(bracketed(subset)))};
}

void Launch::report_culprit(const Error& error) const {
  if (comm) return;
  const int culprit = subset.empty() ? error.peer() : subset.at(error.peer());
  if (culprit != rank) report(error.code() == ErrorCode::kStall ? "stalled" : "lost", cat(culprit));
}

void Launch::report(std::string_view event, const std::string& details) const {
  const std::string name = environment("HVDCPP_REPORT_SOCKET");
  if (name.empty() || is_child) return;
  const ops::File socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const ops::AbstractAddress address(name);
  const std::string text = cat(event, " ", rank, " ", details);
  sendto(socket.get(), text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL, address.get(), address.size());
}

}  // namespace hvd::core
