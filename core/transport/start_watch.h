#pragma once

#include <future>
#include <thread>

#include "core/launch.h"
#include "core/options.h"

namespace hvd::core {

/// Enforces the start timeout, unless it is destroyed in time. A wait inside MPI_Init cannot be given up, so
/// the only way out is to end the process.
class StartWatch {
 public:
  StartWatch(const Launch& launch, const Options& options);
  StartWatch(const StartWatch&) = delete;
  StartWatch& operator=(const StartWatch&) = delete;
  ~StartWatch();

 private:
  std::promise<void> met_;
  std::thread thread_;
};

}  // namespace hvd::core
