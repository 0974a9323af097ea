#pragma once

#include <string>

namespace hvd::core {

enum class Launcher { kNone, kHvdrun, kTorchrun };

/// What the program that started this process says about the job.
struct Launch {
  Launcher launcher = Launcher::kNone;
  int rank = 0;
  int size = 1;
  /// How many ranks share this host.
  int local_size = 1;
  /// The same on all ranks of a host, and different from any other job's there.
  std::string job;

  static Launch from_environment();
};

/// Tells hvdrun, if it listens, that `rank` fails only because `peer` is gone, so that it blames the right
/// one.
void report_lost_peer(int rank, int peer);

}  // namespace hvd::core
