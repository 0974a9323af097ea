#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/application.h"
#include "core/monitor/log.h"
#include "core/types.h"

namespace hvd::core {

enum class BackendChoice : uint8_t { kAuto, kSharedMemory, kMpi };
enum class ReplicaCheck : uint8_t { kError, kWarn, kOff };

std::string_view name_of(BackendChoice choice);
std::string_view name_of(ReplicaCheck check);

/// Settings of a runtime. `from_environment` reads each from the variable named at its field.
struct Options {
  /// HOROVOD_FUSION_THRESHOLD: the most bytes that are fused into one operation; 0 fuses nothing.
  size_t fusion_threshold = size_t{128} << 20;
  /// HOROVOD_CACHE_CAPACITY: how many requests a rank remembers, to send them as a number; 0 is none.
  size_t cache_capacity = 1024;
  /// HOROVOD_START_TIMEOUT, in seconds: how long to wait for the other ranks to start.
  Duration start_timeout = std::chrono::seconds(30);
  /// HVDCPP_REDUCE_THREADS: the cores that one large reduction may use; 0 is this rank's share of the host.
  int reduce_threads = 0;
  /// HVDCPP_BACKEND: `auto` is shared memory within a host and MPI between hosts; `shm` and `mpi` are one
  /// alone.
  BackendChoice backend = BackendChoice::kAuto;
  /// HVDCPP_NCCL_LIBRARY: the path of NCCL; empty for the copy that the process has loaded, else the
  /// system's.
  std::string nccl_library;

  /// HOROVOD_STALL_CHECK_TIME_SECONDS: how long a request may wait for a rank before each warning; 0 is for
  /// ever. HOROVOD_STALL_CHECK_DISABLE sets this and the next to 0.
  Duration stall_warning = std::chrono::seconds(60);
  /// HOROVOD_STALL_SHUTDOWN_TIME_SECONDS: the same, before the job fails.
  Duration stall_shutdown = std::chrono::minutes(30);
  /// HVDCPP_CHECK_DEADLOCK: whether ranks that wait for each other fail at once.
  bool check_deadlock = true;
  /// HVDCPP_CHECK_REPLICAS: what happens when the ranks' weights differ.
  ReplicaCheck replica_check = ReplicaCheck::kError;

  /// HOROVOD_TIMELINE: the file to which rank 0 writes a trace from the start; empty for none.
  std::string timeline;
  /// HOROVOD_TIMELINE_MARK_CYCLES: whether that trace marks each round of negotiation.
  bool timeline_marks_cycles = false;
  /// HVDCPP_REPORT: whether to tell hvdrun, at shutdown, where the time went.
  bool report = false;
  /// HOROVOD_LOG_LEVEL: the least that reaches `log`.
  LogLevel log_level = LogLevel::kWarning;
  /// HOROVOD_LOG_HIDE_TIME=0 makes the default sink show the time.
  LogSink log = stderr_sink();

  /// MPI_Init cannot be given up. If this is false, a start that times out there is logged and goes on
  /// waiting.
  bool may_exit = true;
  /// Called only on threads that submit or wait. If empty, callers use the default stream.
  StreamSource current_stream;
  Application application;

  static Options from_environment();

  void say(LogLevel level, const std::string& text) const {
    if (level >= log_level && log) log(level, text);
  }
  void warn(const std::string& text) const { say(LogLevel::kWarning, text); }
};

/// The value of a variable that must hold a number from 0 to `highest`, or `fallback` if it is not set.
double number_from_environment(const char* name, double fallback, double highest);

}  // namespace hvd::core
