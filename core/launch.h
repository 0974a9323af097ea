#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/pmi/rendezvous.h"
#include "core/types.h"
#include "ops/mpi/loader.h"

namespace hvd::core {

/// kScheduler is any program that sets only RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
enum class Launcher : uint8_t { kNone, kHvdrun, kTorchrun, kOpenMpi, kHydra, kSlurm, kOtherMpi, kScheduler };

std::string_view name_of(Launcher launcher);

/// What the program that started this process says about the job, and which part of it the runtime is for.
struct Launch {
  /// Stands for a size that the environment does not give, and that only MPI can tell.
  static constexpr int kUnknown = 0;

  Launcher launcher = Launcher::kNone;
  int rank = 0;
  int size = 1;
  /// How many ranks share this host.
  int local_size = 1;
  /// A name that is the same on all ranks of a host and differs from any other job's there. It is empty if
  /// the launcher gives nothing from which to make one.
  std::string job;
  ops::mpi::Expectation mpi;
  /// Set if the launcher cannot start MPI, so that the ranks must serve it themselves.
  std::optional<pmi::Rendezvous> rendezvous;
  /// One of the launcher's variables, as "NAME=value", which all processes of this rank have.
  std::string inherited_variable;
  /// Whether this is a job inside the launcher's, such as the job of one that a rank's child gets. The
  /// launcher hears nothing of it.
  bool is_child = false;
  /// How many ancestors in the job have loaded hvdcpp; see rank_claim.h.
  int depth = 0;

  /// If not empty, the job shrinks to these ranks, numbered in this order.
  std::vector<int> subset;
  /// The bits of an application's MPI_Comm, to which the job shrinks instead.
  std::optional<uintptr_t> comm;

  static Launch from_environment();

  /// Has the ranks meet at rank 0's server, unless they are known to share a host.
  void meet_at(pmi::Rendezvous place);

  /// The launch of `subset` alone, for a job on one host.
  Launch narrowed() const;
  /// Throws unless `subset` lists different ranks of such a world, this one among them.
  void check_subset(int world_rank, int world_size) const;

  /// Sends hvdrun, if it listens, "<event> <this rank> <details>". docs/hvdrun.md lists the events.
  void report(std::string_view event, const std::string& details = "") const;
  /// Tells hvdrun that this rank fails only because of another, so that it blames the right one.
  void report_culprit(const Error& error) const;
};

}  // namespace hvd::core
