#include "core/transport/mpi_tuning.h"

#include "core/transport/start_terms.h"
#include "ops/base/file.h"
#include "ops/mpi/abi.h"

namespace hvd::core {
namespace {

static_assert(static_cast<int>(MpiCollectives::kAlways) == static_cast<int>(ops::mpi::LibraryUse::kAlways) &&
              static_cast<int>(MpiCollectives::kNever) == static_cast<int>(ops::mpi::LibraryUse::kNever));

/// What a rank tells the others of its settings and its host.
struct TuningInfo {
  uint32_t message_size;
  MpiCollectives collectives;
  bool has_rdma;
  bool has_threads;
  uint8_t padding = 0;
};

void check_settings_match(std::span<const TuningInfo> infos) {
  check_start_terms(infos.size(), [&](size_t rank) -> std::vector<Term> {
    return {{"HVDCPP_MPI_COLLECTIVES", std::string(name_of(infos[rank].collectives))},
            {"HVDCPP_MPI_MESSAGE_SIZE", cat(infos[rank].message_size)}};
  });
}

/// Empty if there is no such folder.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::error_code missing;
  return {std::filesystem::directory_iterator(folder, missing), {}};
}

}  // namespace

bool has_rdma(const std::filesystem::path& device_classes) {
  for (const auto& device : entries_of(device_classes / "infiniband")) {
    for (const auto& port : entries_of(device / "ports")) {
      if (ops::read_file(port / "state").find("ACTIVE") != std::string::npos) return true;
    }
  }
  return !entries_of(device_classes / "cxi").empty();
}

ops::mpi::Tuning agree_on_tuning(const ops::mpi::Communicator& comm, size_t hosts, const Options& options,
                                 const ops::Waiter& waiter) {
  namespace mpi = ops::mpi;
  const std::vector<TuningInfo> infos =
      comm.allgather(TuningInfo{static_cast<uint32_t>(options.mpi_message_size), options.mpi_collectives,
                                has_rdma(), comm.library->thread_level() >= mpi::kThreadMultiple},
                     waiter);
  check_settings_match(infos);
  const bool is_rdma = std::ranges::all_of(infos, &TuningInfo::has_rdma);
  mpi::Tuning tuning{.pipelining = hosts == 1 ? mpi::kWithinHost
                                   : is_rdma  ? mpi::kOverRdma
                                              : mpi::kOverTcp,
                     .library_use = static_cast<mpi::LibraryUse>(options.mpi_collectives),
                     .has_threads = std::ranges::all_of(infos, &TuningInfo::has_threads)};
  if (options.mpi_message_size != 0)
    tuning.pipelining.message_size =
        std::max(options.mpi_message_size / 64 * 64, mpi::Pipelining::kShortestMessage);
  if (comm.rank == 0)
    options.say(LogLevel::kDebug, cat("MPI messages have up to ", tuning.pipelining.message_size, " bytes."));
  return tuning;
}

}  // namespace hvd::core
