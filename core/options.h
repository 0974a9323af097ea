#pragma once

#include <vector>

#include "core/types.h"

namespace hvd::core {

enum class BackendChoice : uint8_t { kAuto, kSharedMemory, kMpi };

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

  static Options from_environment();
};

/// The value of a variable that must hold a number from 0 to `highest`, or `fallback` if it is not set.
double number_from_environment(const char* name, double fallback, double highest);

}  // namespace hvd::core
