#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/types.h"
#include "ops/cuda/stream.h"

namespace hvd::core {

enum class BackendChoice : uint8_t { kAuto, kSharedMemory, kMpi };

/// The stream on which the framework would now queue the calling thread's work for that GPU.
using StreamSource = std::function<ops::cuda::Stream(int gpu)>;
/// May be called on any thread.
using WarningSink = std::function<void(const std::string&)>;

void print_warning(const std::string& text);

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

  /// Called only on threads that submit or wait. If empty, callers use the default stream.
  StreamSource current_stream;
  WarningSink warn = print_warning;

  static Options from_environment();
};

/// The value of a variable that must hold a number from 0 to `highest`, or `fallback` if it is not set.
double number_from_environment(const char* name, double fallback, double highest);

}  // namespace hvd::core
