#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/cuda/library.h"
#include "ops/cuda/stream.h"

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmemPoolHandle_st;
struct CUmod_st;

/// The part of cuda.h that is in use, so that a build needs no CUDA. A test compares it with the real header.
namespace hvd::ops::cuda {

enum Result : int { kSuccess = 0, kOutOfMemory = 2, kDeinitialized = 4, kNotReady = 600 };

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr int kPoolReleaseThreshold = 4;
inline constexpr int kNotCapturing = 0;
inline constexpr int kCaptureModeRelaxed = 2;

using Uuid = std::array<char, 16>;

struct PoolProperties {
  int allocation_type = 1;  // Pinned.
  int handle_types = 0;
  int location_type = 1;  // A device.
  int device = 0;
  std::array<uint64_t, 9> unused{};
};

[[noreturn]] void fail_call(const char* name, Result result);

/// Throws unless it succeeds. Destructors, which can do nothing about a failure, use `call`.
template <class... Args>
struct Call : Symbol<Result, Args...> {
  using Symbol<Result, Args...>::Symbol;

  void operator()(Args... args) const {
    if (const Result result = this->call(args...); result != kSuccess) fail_call(this->name, result);
  }
};

/// A name without its `_v2` would find the function's older ABI.
struct Driver {
  Library library{"libcuda.so.1"};

  Call<unsigned> init{library, "cuInit"};
  Call<int*> get_version{library, "cuDriverGetVersion"};
  Call<Result, const char**> get_error_string{library, "cuGetErrorString"};
  Call<int*> count_devices{library, "cuDeviceGetCount"};
  Call<int*, int> get_device{library, "cuDeviceGet"};
  Call<Uuid*, int> get_uuid{library, "cuDeviceGetUuid_v2"};

  Call<CUctx_st**, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Call<int> release_context{library, "cuDevicePrimaryCtxRelease_v2"};
  Call<CUctx_st*> push_context{library, "cuCtxPushCurrent_v2"};
  Call<CUctx_st**> pop_context{library, "cuCtxPopCurrent_v2"};

  Call<int*, int*> get_priority_range{library, "cuCtxGetStreamPriorityRange"};
  Call<Stream*, unsigned, int> create_stream{library, "cuStreamCreateWithPriority"};
  Call<Stream> destroy_stream{library, "cuStreamDestroy_v2"};
  Call<Stream> query_stream{library, "cuStreamQuery"};
  Call<Stream> synchronize_stream{library, "cuStreamSynchronize"};
  Call<Stream, int*> get_capture_status{library, "cuStreamIsCapturing"};
  Call<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Call<Stream, CUevent_st*, unsigned> wait_event{library, "cuStreamWaitEvent"};

  Call<CUevent_st**, unsigned> create_event{library, "cuEventCreate"};
  Call<CUevent_st*> destroy_event{library, "cuEventDestroy_v2"};
  Call<CUevent_st*, Stream> record_event{library, "cuEventRecord"};
  Call<CUevent_st*> query_event{library, "cuEventQuery"};

  Call<CUmemPoolHandle_st**, const PoolProperties*> create_pool{library, "cuMemPoolCreate"};
  Call<CUmemPoolHandle_st*> destroy_pool{library, "cuMemPoolDestroy"};
  Call<CUmemPoolHandle_st*, int, void*> set_pool_attribute{library, "cuMemPoolSetAttribute"};
  Call<std::byte**, size_t, CUmemPoolHandle_st*, Stream> allocate{library, "cuMemAllocFromPoolAsync"};
  Call<std::byte*, Stream> free{library, "cuMemFreeAsync"};
  Call<void**, size_t> allocate_pinned{library, "cuMemAllocHost_v2"};
  Call<void*> free_pinned{library, "cuMemFreeHost"};
  Call<std::byte*, const std::byte*, size_t, Stream> copy_on_device{library, "cuMemcpyDtoDAsync_v2"};
  Call<std::byte*, const std::byte*, size_t, Stream> copy_to_device{library, "cuMemcpyHtoDAsync_v2"};
  Call<std::byte*, const std::byte*, size_t, Stream> copy_to_host{library, "cuMemcpyDtoHAsync_v2"};

  Call<CUmod_st**, const void*> load_module{library, "cuModuleLoadData"};
  Call<CUmod_st*> unload_module{library, "cuModuleUnload"};
  Call<CUfunc_st**, CUmod_st*, const char*> get_function{library, "cuModuleGetFunction"};
  Call<CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, void**,
       void**>
      launch{library, "cuLaunchKernel"};
};

/// Loads the driver at the first call. Throws if there is none.
const Driver& driver();

/// Starts the driver. Throws, and says what to do, if it has no GPU or cannot load the kernels.
int count_gpus();

/// "12.4".
std::string driver_version();

}  // namespace hvd::ops::cuda
