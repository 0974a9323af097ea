#include "ops/mpi/process.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "ops/base/error.h"
#include "ops/base/file.h"
#include "ops/base/thread.h"
#include "ops/mpi/abi.h"

namespace hvd::ops::mpi {
namespace {

using namespace std::chrono_literals;

struct Process {
  Library* library = nullptr;
  pid_t pid = 0;
  bool owns_mpi = false;
  std::function<void()> finalize;
  std::atomic<bool> broken = false;
  std::atomic<bool> finishing = false;
  std::atomic<bool> is_leased = false;
  std::mutex start_mutex;
  std::mutex finisher_mutex;
  std::thread finisher;
  std::mutex mutex;  // Guards the two callbacks.
  std::function<void()> shut_down;
  std::function<void(int)> on_exit_hook;
};

/// Never destroyed, since exit handlers use it.
Process& process() {
  static auto* const kProcess = new Process;
  return *kProcess;
}

void await_finisher() {
  const std::scoped_lock lock(process().finisher_mutex);
  if (process().finisher.joinable()) process().finisher.join();
}

void shut_down_runtime() {
  std::unique_lock lock(process().mutex);
  const std::function<void()> shut_down = process().shut_down;
  lock.unlock();
  if (shut_down) shut_down();
  await_finisher();
}

void prepare_to_finalize() {
  shut_down_runtime();
  // In MPI_Finalize, MPICH over UCX has its peers confirm each disconnection, and then stops answering. A
  // rank that confirms one while still in an ordinary call would later hang in its own MPI_Finalize. So all
  // ranks get time to end their last call.
  if (process().library->flavor() == Flavor::kMpich) std::this_thread::sleep_for(100ms);
}

void at_exit(int status) {
  Process& self = process();
  if (getpid() != self.pid) return;
  if (status != 0) self.broken = true;
  if (const std::scoped_lock lock(self.mutex); self.on_exit_hook) self.on_exit_hook(status);
  await_finisher();
  if (!self.owns_mpi || self.broken) return;
  try {
    if (self.finalize) {
      shut_down_runtime();
      self.finalize();
    } else if (!self.library->is_finalized()) {
      self.library->finalize();
    }
  } catch (const Error&) {
    return;  // The work is done, and the launcher reports a rank that did not finalise.
  }
}

void register_at_exit() {
#if defined(__GLIBC__)
  on_exit([](int status, void*) { at_exit(status); }, nullptr);
#else
  std::atexit([] { at_exit(0); });
#endif
}

void start_once(Library& library, bool disables_threads) {
  Process& self = process();
  self.owns_mpi = self.owns_mpi || !library.is_initialized();
  if (!library.is_initialized()) library.initialize(disables_threads ? kThreadSerialized : kThreadMultiple);
  // hvdcpp's threads take turns in calling MPI. That is enough only if the application does not call it too.
  if (library.thread_level() < (self.owns_mpi || disables_threads ? kThreadSerialized : kThreadMultiple)) {
    fail(ErrorCode::kUnsupported, library.description(), " runs at thread level ", library.thread_level(),
         ", but hvdcpp calls it from a background thread. Initialise it with MPI_THREAD_MULTIPLE, or with "
         "MPI_THREAD_SERIALIZED and HOROVOD_MPI_THREADS_DISABLE=1.");
  }
  self.library = &library;
  self.pid = getpid();
  library.before_finalize(prepare_to_finalize);
  register_at_exit();
}

}  // namespace

Library& start(const Expectation& expected, bool disables_threads, const Check& interrupt) {
  while (process().finishing) {
    std::this_thread::sleep_for(1ms);
    if (interrupt) interrupt();
  }
  const std::scoped_lock lock(process().start_mutex);
  Library& library = load(expected);
  if (process().broken || library.is_finalized()) {
    fail(ErrorCode::kNotRunning,
         process().broken ? "an earlier failure has left MPI unusable" : "MPI is finalised",
         ", and it cannot start twice in one process. Start the job again.");
  }
  if (process().library == nullptr) start_once(library, disables_threads);
  return library;
}

Lease try_lease() {
  if (process().is_leased.exchange(true)) return nullptr;
  return {&process(), [](Process* self) { self->is_leased = false; }};
}

void set_shutdown(std::function<void()> shut_down) {
  const std::scoped_lock lock(process().mutex);
  process().shut_down = std::move(shut_down);
}

void set_on_exit(std::function<void(int)> on_exit) {
  const std::scoped_lock lock(process().mutex);
  process().on_exit_hook = std::move(on_exit);
}

void replace_finalize(std::function<void()> finalize) { process().finalize = std::move(finalize); }

void finish_in_background(std::function<bool()> step) {
  await_finisher();
  const std::scoped_lock lock(process().finisher_mutex);
  process().finishing = true;
  process().finisher = start_thread("hvd-mpi-finish", [step = std::move(step)]() mutable {
    try {
      for (const auto since = Clock::now(); !process().broken && !step();) {
        std::this_thread::sleep_for(std::min<Duration>((Clock::now() - since) / 8, 2ms));
      }
    } catch (const Error&) {
      mark_broken();
    }
    step = nullptr;
    process().finishing = false;
  });
}

void unlink_shared_files() {
  for (const std::string& mapping : split(read_file("/proc/self/maps"), '\n')) {
    const size_t start = std::min(mapping.find(" /dev/shm/mpich_shm_"), mapping.find(" /dev/shm/mpich_vci_"));
    if (start != std::string::npos && !mapping.ends_with(" (deleted)")) unlink(&mapping[start + 1]);
  }
}

void mark_broken() { process().broken = true; }

}  // namespace hvd::ops::mpi
