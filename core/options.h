#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/application.h"
#include "core/monitor/log.h"
#include "core/types.h"
#include "ops/cuda/allocator.h"

namespace hvd::core {

struct Launch;

enum class BackendChoice : uint8_t { kAuto, kSharedMemory, kMpi, kCcl };
enum class MpiCollectives : uint8_t { kAuto, kAlways, kNever };
enum class ReplicaCheck : uint8_t { kError, kWarn, kOff };

/// Whether even a job on one host needs MPI. With oneCCL, MPI carries the negotiation.
constexpr bool always_starts_mpi(BackendChoice choice) {
  return choice == BackendChoice::kMpi || choice == BackendChoice::kCcl;
}

std::string_view name_of(BackendChoice choice);
std::string_view name_of(MpiCollectives choice);
std::string_view name_of(ReplicaCheck check);

/// The settings of a runtime. Those that have a variable are declared in bindings/python/hvdcpp/_settings.py.
struct Options {
  // Start of what tools/settings.py writes.
  /// HVDCPP_BACKEND: what carries CPU tensors. `auto` uses shared memory within a host and MPI between hosts.
  /// `shm` uses only shared memory, so the job must be on one host. `mpi` uses MPI within a host too. `ccl`
  /// uses oneCCL, and is the default if `HOROVOD_CPU_OPERATIONS` is `CCL`.
  BackendChoice backend = BackendChoice::kAuto;
  /// HOROVOD_FUSION_THRESHOLD, in bytes: the size of the largest fused operation; 0 turns fusion off. Tensor
  /// fusion combines small tensors that are ready at the same time into one operation. A value below 25 MiB
  /// also limits the buckets in which an optimizer sends its gradients. It must be the same on all ranks.
  size_t fusion_threshold = 134217728;
  /// HOROVOD_CACHE_CAPACITY: how many requests a rank remembers; 0 turns the cache off. Before a collective
  /// runs, each rank announces its name, shape and dtype to the others. If the same request is in the cache,
  /// the rank sends only a number.
  size_t cache_capacity = 1024;
  /// HVDCPP_REDUCE_THREADS: how many cores one large reduction may use; 0 is the rank's share of the host. At
  /// most 8 are used, and more than one needs oneTBB.
  int reduce_threads = 0;
  /// HVDCPP_NCCL_LIBRARY: the path of the NCCL library. By default it is the copy that the process has
  /// loaded, such as torch's, or else the system's.
  std::string nccl_library;
  /// HOROVOD_START_TIMEOUT: how long the ranks may take to start and meet. The ranks meet in `hvd.init()`, so
  /// raise it if some take long to get there. The default grows by a second for each further host, up to 600.
  /// A value of 0 does not lift the limit, so the flag refuses it.
  Duration start_timeout = std::chrono::milliseconds(30'000);
  /// HOROVOD_STALL_CHECK_TIME_SECONDS: warn when a rank keeps others waiting this long; 0 is never. A stall
  /// is a collective that some ranks have called and others have not. The warning names the missing ranks,
  /// and repeats at this interval.
  Duration stall_warning = std::chrono::milliseconds(60'000);
  /// HOROVOD_STALL_SHUTDOWN_TIME_SECONDS: fail when a rank keeps others waiting this long; 0 is never. Raise
  /// it if one rank works alone for longer, as in a long evaluation. In C++, the error is a `StallError`.
  Duration stall_shutdown = std::chrono::milliseconds(1'800'000);
  /// HVDCPP_CHECK_DEADLOCK: fail at once when all ranks wait for different things. Such ranks have called
  /// different collectives, and none of them could go on. In C++, the error is a `DeadlockError`.
  bool check_deadlock = true;
  /// HVDCPP_CHECK_REPLICAS: what happens when the ranks' weights differ. In data-parallel training all ranks
  /// must hold the same weights, so a wrapped optimizer compares checksums of them from time to time. Under
  /// `--as-horovod` the default is `warn`.
  ReplicaCheck replica_check = ReplicaCheck::kError;
  /// HOROVOD_TIMELINE: the file for a trace that Perfetto opens. Rank 0 writes a timeline of all ranks'
  /// collectives there, from the start of the job.
  std::string timeline;
  /// HVDCPP_REPORT: end with a table of the time spent in communication. Each rank sends hvdrun its figures
  /// when it shuts down. The guide to profiling explains the table.
  bool report = false;
  /// HOROVOD_LOG_LEVEL: the lowest level that is logged.
  LogLevel log_level = LogLevel::kWarning;
  /// HOROVOD_TIMELINE_MARK_CYCLES: mark each round of negotiation in the trace. In a round of negotiation,
  /// the ranks agree on which collectives to run next.
  bool timeline_marks_cycles = false;
  /// HOROVOD_MPI_THREADS_DISABLE: start MPI without `MPI_THREAD_MULTIPLE`. Some MPI libraries are faster
  /// without it. Your own code, such as mpi4py, must then not call MPI while the job runs.
  bool mpi_threads_disable = false;
  /// HVDCPP_MPI_COLLECTIVES: when the MPI library's own collectives are used. Otherwise hvdcpp runs its own
  /// algorithms over MPI's point-to-point messages. `auto` uses the library's collectives from 8 hosts on. It
  /// must be the same on all ranks.
  MpiCollectives mpi_collectives = MpiCollectives::kAuto;
  /// HVDCPP_MPI_MESSAGE_SIZE, in bytes: the size of the messages that a long transfer is cut into. With 0,
  /// hvdcpp chooses the size for the kind of network. A message has at least 4 KiB. It must be the same on
  /// all ranks.
  size_t mpi_message_size = 0;
  // End of what tools/settings.py writes.

  /// Receives the messages of `log_level` and above.
  LogSink log = stderr_sink();
  /// Whether the runtime may end the process when MPI_Init exceeds `start_timeout` or a GPU hangs on after an
  /// abort, since neither wait can be cancelled, and may set its exit code. If it may not, it only logs.
  bool may_exit = true;
  /// Gives the calling thread's CUDA stream. It is called only on threads that submit or wait. If it is
  /// empty, those threads are taken to use the default stream.
  StreamSource current_stream;
  /// May be empty.
  ops::cuda::Allocator gpu_allocator;
  Application application;

  /// The defaults, overridden by the variables that are set. Throws if one of them holds a bad value.
  static Options from_environment();
  /// The same for a job that was launched so. Its default `start_timeout` grows with its hosts.
  static Options for_launch(const Launch& launch);

  void say(LogLevel level, const std::string& text) const {
    if (level >= log_level && log) log(level, text);
  }
  void warn(const std::string& text) const { say(LogLevel::kWarning, text); }
};

/// The value of a variable that must hold a number from 0 to `highest`, or `fallback` if it is not set.
double number_from_environment(const char* name, double fallback, double highest);

}  // namespace hvd::core
