#pragma once

#include <future>
#include <optional>
#include <thread>

#include "core/launch.h"
#include "core/options.h"

namespace hvd::core {

/// Watches MPI's start until it is destroyed. A wait inside MPI_Init cannot be given up, so if the start
/// timeout passes or a rank is lost, the only way out is to end the process.
class StartWatch {
 public:
  /// Returns the error that names a lost rank, if there is one.
  using FindLoss = std::function<std::optional<Error>()>;

  StartWatch(const Launch& launch, const Options& options, FindLoss find_loss = {});
  StartWatch(const StartWatch&) = delete;
  StartWatch& operator=(const StartWatch&) = delete;
  ~StartWatch();

 private:
  std::promise<void> met_;
  std::thread thread_;
};

}  // namespace hvd::core
