#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

/// What a test can see and do in the emulation, beyond the calls of cuda.h and nccl.h.
///
/// The emulation takes the worst that the real libraries may do: every stream runs late on a thread of its
/// own, fresh memory holds junk, a device address faults on the host, and NCCL waits for a dead peer for
/// ever. It ends the process when a call breaks a rule.
namespace hvd::emulator {

inline constexpr int kGpus = 8;
/// In place of a GPU, it names the trace of "new thread" and "sleep". Only with-emulation keeps that.
inline constexpr int kHost = kGpus;

/// What a GPU was asked for since the last call: kernels, NCCL calls and blocking waits. A launch of NCCL's
/// adds "hand-off" if it is made on a communicator's own thread, and "NCCL starts a thread" if it does so.
std::vector<std::string> take_trace(int gpu);
/// The same as lines of text, for Python and dlsym. They last until the thread's next call.
extern "C" const char* take_trace_lines(int gpu);

/// The NVTX calls of this thread since the last call.
std::vector<std::string> take_ranges();

/// The bytes that a GPU's pools have handed out and not got back yet.
size_t pooled_bytes(int gpu);

/// How often this process has called cuEventCreate.
int created_events();

/// Leaves a GPU this much memory beyond what is in use now.
void limit_memory(int gpu, size_t free_bytes);
inline constexpr size_t kNoLimit = size_t{1} << 50;

/// Has the communicators on a GPU report an error in the background, and stop moving data.
void break_nccl(int gpu);

/// Has the communicators on a GPU stop moving data without any error, as behind a switch that drops packets.
/// With `outlasts_abort` their kernels never end, as on a GPU that has hung. Python calls it too.
extern "C" void hang_nccl(int gpu, bool outlasts_abort = false);

/// How the communicators that are made from now on behave. NCCL_COMM_BLOCKING counts too, as in NCCL.
struct NcclTraits {
  /// As ncclGetVersion gives it. Zero is that of nccl.h.
  int version = 0;
  /// How long ncclCommDestroy takes. EMULATED_NCCL_TEARDOWN_MS sets it for a whole process.
  std::chrono::milliseconds teardown{};
  /// A launch blocks while this many kernels have not ended.
  int queue_depth = 1024;
  /// Whether an abort also ends the hung kernels of the other members in this process, with no result and no
  /// error. NCCL's aborted kernels skip their copies, but go on telling their peers that data has come.
  bool abort_releases_peers = false;
  /// Runs with the GPU's number before a communicator is made, and before it connects at a first use.
  std::function<void(int gpu)> before_connecting;
};
void set_nccl_traits(NcclTraits traits);

}  // namespace hvd::emulator
