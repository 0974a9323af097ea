#include "core/transport/start_watch.h"

#include <cstdlib>

#include "ops/base/thread.h"

namespace hvd::core {
namespace {

/// Counts short waits, so that a job that is suspended and resumed does not run out of time.
void watch_start(const std::future<void>& met, const Launch& launch, const Options& options) {
  for (Duration waited{}; waited <= options.start_timeout; waited += kCheckInterval) {
    if (met.wait_for(kCheckInterval) == std::future_status::ready) return;
  }
  options.say(LogLevel::kFatal,
              cat("some rank did not reach init() within ", in_seconds(options.start_timeout),
                  ". MPI starts only once every launched process calls init() or imports mpi4py.MPI, even "
                  "one that `comm` leaves out. Check that, or allow more time with hvdrun's "
                  "--start-timeout or HOROVOD_START_TIMEOUT."));
  launch.report("timeout");
  if (options.may_exit) std::_Exit(EXIT_FAILURE);
}

}  // namespace

StartWatch::StartWatch(const Launch& launch, const Options& options)
    : thread_(ops::start_thread("hvd-mpi-start",
                                [&, met = met_.get_future()] { watch_start(met, launch, options); })) {}

StartWatch::~StartWatch() {
  met_.set_value();
  thread_.join();
}

}  // namespace hvd::core
