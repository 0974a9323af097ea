#include "core/transport/transport.h"

#include "core/negotiation/negotiator.h"
#include "core/pmi/world.h"
#include "core/transport/cluster.h"
#include "ops/ccl/loader.h"
#include "ops/cpu/solo_backend.h"

namespace hvd::core {
namespace {

/// A job of one rank: every request is decided as it is announced.
class SoloTransport final : public Transport {
 public:
  Placement placement() const override { return {}; }
  ops::Waiter& waiter() override { return waiter_; }

  void announce(std::span<const Announcement> announcements) override {
    for (const Announcement& announcement : announcements) negotiator_.receive(announcement, decided_);
  }

  bool receive(Batch& batch) override {
    batch = std::exchange(decided_, {});
    return !batch.empty();
  }

  bool has_news() override { return !decided_.empty(); }
  Duration sleep_limit(bool /*is_waiting*/) const override { return Duration::max(); }
  std::unique_ptr<ops::Backend> make_backend(int /*set*/, const RankSet& /*members*/) override {
    return ops::make_solo_backend();
  }
  void check_peers() override {}
  void close(std::optional<int> /*culprit*/) override {}

 private:
  ops::Doorbell doorbell_;
  ops::Waiter waiter_{doorbell_, /*crowded=*/false};
  Negotiator negotiator_{1};
  Batch decided_;
};

std::unique_ptr<Transport> connect_on_one_host(const Launch& launch, const Options& options,
                                               const Check& interrupt) {
  if (launch.size == 1) return std::make_unique<SoloTransport>();
  return make_host_transport(launch, options, interrupt);
}

}  // namespace

bool needs_mpi(const Launch& launch, const Options& options) {
  if (launch.comm) return true;
  if (launch.size == 1) return false;
  return always_starts_mpi(options.backend) || launch.job.empty() || launch.local_size != launch.size;
}

bool is_mpi_job(const Launch& launch, const Options& options) {
  if (pmi::world() != nullptr) return true;
  if (launch.launcher == Launcher::kNone || launch.rendezvous || launch.launcher == Launcher::kTorchrun)
    return false;
  if (launch.launcher != Launcher::kHvdrun && launch.mpi.flavor) return true;
  return always_starts_mpi(options.backend) || needs_mpi(launch, options);
}

std::unique_ptr<Transport> connect(const Launch& launch, const Options& options, const Check& interrupt) {
  if (!needs_mpi(launch, options)) return connect_on_one_host(launch.narrowed(), options, interrupt);
  if (launch.rendezvous) {
    if (const std::optional<std::string> name = pmi::meet(launch, options, interrupt)) {
      Launch named = launch;
      named.job = *name;
      return connect_on_one_host(named.narrowed(), options, interrupt);
    }
  }
  if (options.backend == BackendChoice::kCcl)
    ops::ccl::load();  // Before the others wait for this rank in MPI.
  Cluster cluster = form_cluster(launch, options, interrupt);
  const ops::mpi::Communicator comm = cluster.comm;
  if (comm.size == 1 || (cluster.hosts.size() == 1 && !always_starts_mpi(options.backend))) {
    comm.library->free(comm.handle);
    return connect_on_one_host({.rank = comm.rank, .size = comm.size, .job = cluster.job}, options,
                               interrupt);
  }
  if (options.backend == BackendChoice::kSharedMemory) {
    fail(ErrorCode::kInvalidArgument, "HVDCPP_BACKEND is shm, but this job spans ", cluster.hosts.size(),
         " hosts. Unset it: shared memory is then still used within each host.");
  }
  return make_cluster_transport(std::move(cluster), options, interrupt);
}

}  // namespace hvd::core
