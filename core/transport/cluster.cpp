#include "core/transport/cluster.h"

#include <array>
#include <map>
#include <random>

#include "core/pmi/world.h"
#include "core/transport/mpi_tuning.h"
#include "core/transport/start_terms.h"
#include "core/transport/start_watch.h"
#include "ops/base/processes.h"
#include "ops/mpi/process.h"

namespace hvd::core {
namespace {

namespace mpi = ops::mpi;

/// Waits for the MPI collectives of the start, before there is a transport with a waiter of its own.
class StartWaiter {
 public:
  explicit StartWaiter(const Check& interrupt) {
    waiter_.set_check([&interrupt] {
      try {
        pmi::check_world();
        if (interrupt) interrupt();
      } catch (...) {
        mpi::mark_broken();  // A collective that is given up stays pending.
        throw;
      }
    });
  }

  const ops::Waiter& get() const { return waiter_; }

 private:
  ops::Doorbell doorbell_;
  ops::Waiter waiter_{doorbell_, /*crowded=*/true};
};

/// What a rank tells all others at the start. Its layout never changes, so that ranks with different versions
/// of hvdcpp can find that out.
struct RankInfo {
  std::array<char, 32> version{};
  uint64_t host = 0;
  uint64_t nonce = 0;
  uint64_t backend = 0;
};

RankInfo own_info(const Launch& launch, const Options& options) {
  std::random_device random;
  RankInfo info{.host = launch.rendezvous ? ops::container_identity() : ops::host_identity(),
                .nonce = std::uniform_int_distribution<uint64_t>()(random),
                .backend = static_cast<uint64_t>(options.backend)};
  std::string_view(HVDCPP_VERSION).copy(info.version.data(), info.version.size() - 1);
  return info;
}

void check_ranks_match(std::span<const RankInfo> infos) {
  check_start_terms(infos.size(), [&](size_t rank) -> std::vector<Term> {
    // Where `shm` works at all, it is what `auto` does.
    const auto given = static_cast<BackendChoice>(
        std::min<uint64_t>(infos[rank].backend, static_cast<uint64_t>(BackendChoice::kCcl)));
    const BackendChoice backend = given == BackendChoice::kSharedMemory ? BackendChoice::kAuto : given;
    return {{"the version of hvdcpp", infos[rank].version.data()},
            {"HVDCPP_BACKEND", std::string(name_of(backend))}};
  });
}

void check_world(mpi::Library& library, const Launch& launch) {
  const int size = library.size(library.world());
  const int rank = library.rank(library.world());
  if (launch.size == Launch::kUnknown || (size == launch.size && rank == launch.rank)) return;
  fail(ErrorCode::kSystem, name_of(launch.launcher), " started this process as rank ", launch.rank, " of ",
       launch.size, ", but ", library.description(), " sees it as rank ", rank, " of ", size, ". ",
       launch.launcher == Launcher::kSlurm
           ? "Pass srun the --mpi= that this library needs (pmix for Open MPI, pmi2 for MPICH), or name"
           : "Use the mpirun that belongs to this library, or name",
       " another library in HVDCPP_MPI_LIBRARY.");
}

mpi::Communicator make_communicator(const Launch& launch, const Options& options, const ops::Waiter& waiter,
                                    const Check& interrupt) {
  mpi::Library& library = mpi::start(launch.mpi, options.mpi_threads_disable, interrupt);
  check_world(library, launch);
  launch.report("mpi");
  mpi::set_on_exit([launch](int code) { launch.report("exiting", cat(code & 0xff)); });
  if (launch.subset.empty()) {
    const mpi::Comm parent = launch.comm ? mpi::Comm{*launch.comm} : library.world();
    return mpi::Communicator::duplicate(library, parent, waiter);
  }
  launch.check_subset(library.rank(library.world()), library.size(library.world()));
  const mpi::Comm comm = library.subset(library.world(), launch.subset);
  library.return_errors(comm);
  return {&library, comm, library.rank(comm), library.size(comm)};
}

}  // namespace

Placement Cluster::placement() const {
  Placement placement{.rank = comm.rank,
                      .size = comm.size,
                      .local_rank = neighbours().position_of(comm.rank),
                      .local_size = neighbours().size(),
                      .cross_size = 0};
  for (size_t host = 0; host < hosts.size(); ++host) {
    if (host == own_host) placement.cross_rank = placement.cross_size;
    if (hosts[host].size() > placement.local_rank) ++placement.cross_size;
    if (hosts[host].size() != placement.local_size) placement.is_homogeneous = false;
  }
  return placement;
}

mpi::Lease lease_mpi(const mpi::Communicator& comm, const Check& interrupt) {
  mpi::Lease lease = mpi::try_lease();
  // All ranks refuse together. Otherwise those that got their lease would wait for the others.
  const std::vector<uint8_t> refused = comm.allgather<uint8_t>(lease ? 0 : 1, StartWaiter(interrupt).get());
  RankSet busy;
  for (int rank = 0; rank < comm.size; ++rank) {
    if (refused[rank] != 0) busy.add(rank);
  }
  if (busy.empty()) return lease;
  comm.library->free(comm.handle);
  fail(ErrorCode::kUnsupported, "another runtime is using MPI on ", busy.to_string(),
       ", and a process can have only one that does. Shut that one down first, or give it process sets.");
}

Cluster form_cluster(const Launch& launch, const Options& options, const Check& interrupt) {
  const StartWatch watch(launch, options);
  const StartWaiter start_waiter(interrupt);
  const ops::Waiter& waiter = start_waiter.get();
  Cluster cluster{.comm = make_communicator(launch, options, waiter, interrupt),
                  .is_whole_world = launch.subset.empty() && !launch.comm};
  const std::vector<RankInfo> infos = cluster.comm.allgather(own_info(launch, options), waiter);
  mpi::Library& library = *cluster.comm.library;
  if (cluster.comm.size == library.size(library.world())) mpi::unlink_shared_files();
  check_ranks_match(infos);
  std::map<uint64_t, size_t> host_numbers;
  for (int rank = 0; rank < cluster.comm.size; ++rank) {
    const auto [host, is_new] = host_numbers.emplace(infos[rank].host, cluster.hosts.size());
    if (is_new) cluster.hosts.emplace_back();
    cluster.hosts[host->second].add(rank);
    if (rank == cluster.comm.rank) cluster.own_host = host->second;
  }
  cluster.job = cat(infos[cluster.neighbours().first()].nonce);
  cluster.tuning = agree_on_tuning(cluster.comm, cluster.hosts.size(), options, waiter);
  return cluster;
}

}  // namespace hvd::core
