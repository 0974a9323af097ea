#pragma once

#include <string>
#include <vector>

/// What a test can see and do in the emulation, beyond the calls of cuda.h and nccl.h.
///
/// The emulation takes the worst that the real libraries may do: every stream runs late on a thread of its
/// own, fresh memory holds junk, a device address faults on the host, and NCCL waits for a dead peer for
/// ever. It ends the process when a call breaks a rule.
namespace hvd::emulator {

inline constexpr int kGpus = 8;

/// What a GPU was asked for since the last call: kernels, NCCL calls and blocking waits.
std::vector<std::string> take_trace(int gpu);

/// The NVTX calls of this thread since the last call.
std::vector<std::string> take_ranges();

/// The bytes that a GPU's pools have handed out and not got back yet.
size_t pooled_bytes(int gpu);

/// Has the communicators on a GPU report an error in the background, and stop moving data.
void break_nccl(int gpu);

}  // namespace hvd::emulator
