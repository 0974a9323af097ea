#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

/// Runs its tasks in order, and starts them late.
struct CUstream_st {
  CUstream_st(int gpu, int priority) : gpu(gpu), priority(priority) {}
  ~CUstream_st();

  void enqueue(std::function<void()> task);
  bool is_idle();
  void synchronize();

  const int gpu;
  const int priority;
  bool capturing = false;

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  size_t unfinished_ = 0;
  bool closing_ = false;
  std::thread thread_{[this] { run(); }};
};

/// The state that the emulated driver and NCCL share.
namespace hvd::emulator {

inline constexpr int kHighestPriority = -5;

/// Ends the process unless the rule holds.
void require(bool holds, const std::string& rule);
void trace(int gpu, std::string entry);

/// The GPU of this thread's current context, which it must have.
int current_gpu();
/// Null is the current context's default stream.
CUstream_st& stream_of(CUstream stream);

bool is_device_address(const void* address);
CUdeviceptr reserve(int gpu, size_t size, bool pooled);
/// Only between these two may a reserved address be used.
void commit(CUdeviceptr address);
void release(CUdeviceptr address);
/// Where the host finds `size` bytes of device memory, which must lie within one live allocation.
std::byte* resolve(const void* address, size_t size);

using Kernel = void (*)(CUstream_st& stream, unsigned blocks, unsigned threads, const void* arguments);
/// Null if there is none of that name.
Kernel find_kernel(const std::string& name);

}  // namespace hvd::emulator
