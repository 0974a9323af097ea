// The calls of cuda_runtime_api.h that torch makes, on top of the emulated driver. With this library in
// LD_PRELOAD, torch finds GPUs, and its own allocator, streams and events run on them. Any other call reaches
// the real CUDA runtime, which fails for want of a driver.

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "tests/cuda/emulator/control.h"
#include "tests/cuda/emulator/device.h"

namespace hvd::emulator {
namespace {

constexpr size_t kReportedMemory = size_t{16} << 30;

thread_local int chosen_gpu = 0;
thread_local cudaError_t last_error = cudaSuccess;

/// The runtime API follows a context that the driver API has made current.
int device() {
  CUdevice gpu = 0;
  return cuCtxGetDevice(&gpu) == CUDA_SUCCESS ? gpu : chosen_gpu;
}

/// Makes a driver call in the context of a GPU. No context stays current, so hvdcpp must set its own.
template <class Call>
cudaError_t on_gpu(int gpu, Call call) {
  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, gpu);
  cuCtxPushCurrent(context);
  const auto error = static_cast<cudaError_t>(call());  // The two APIs number their errors alike.
  cuCtxPopCurrent(&context);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

template <class Call>
cudaError_t on_stream(cudaStream_t stream, Call call) {
  return on_gpu(stream == nullptr ? device() : stream->gpu, call);
}

template <class T>
cudaError_t answer(T* place, std::type_identity_t<T> value) {
  *place = value;
  return cudaSuccess;
}

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

/// The pinned blocks. Never destroyed, like the driver's state.
struct Registry {
  std::mutex mutex;
  std::vector<std::pair<const std::byte*, size_t>> pinned;
};

Registry& registry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

bool is_pinned(const void* pointer) {
  const std::scoped_lock lock(registry().mutex);
  for (const auto& [start, size] : registry().pinned) {
    if (address_of(pointer) - address_of(start) < size) return true;
  }
  return false;
}

}  // namespace
}  // namespace hvd::emulator

using namespace hvd::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceCount(int* count) {
  const char* chosen = std::getenv("EMULATED_GPUS");
  return answer(count, chosen != nullptr ? std::stoi(chosen) : kGpus);
}

cudaError_t cudaGetDevice(int* gpu) {
  // torch asks this before it runs an operator, and after it has registered the kernels that we replace.
  static std::atomic_flag is_loaded;
  if (!is_loaded.test_and_set() && dlopen(TORCH_OPERATORS, RTLD_NOW) == nullptr) require(false, dlerror());
  return answer(gpu, device());
}

cudaError_t cudaSetDevice(int gpu) {
  return gpu >= 0 && gpu < kGpus ? answer(&chosen_gpu, gpu) : last_error = cudaErrorInvalidDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  *properties = {.name = "host emulation, no GPU"};
  properties->totalGlobalMem = kReportedMemory;
  properties->major = 9;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  return static_cast<cudaError_t>(cuDeviceGetUuid(&properties->uuid, gpu));
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*gpu*/, int /*peer*/) { return answer(can, 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return static_cast<cudaError_t>(cuCtxGetStreamPriorityRange(lowest, highest));
}

cudaError_t cudaDeviceSynchronize() { return on_gpu(device(), cuCtxSynchronize); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return answer(free, *total = kReportedMemory); }

cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (size > kReportedMemory) return last_error = cudaErrorMemoryAllocation;
  return on_gpu(device(), [&] { return cuMemAlloc(reinterpret_cast<CUdeviceptr*>(pointer), size); });
}

cudaError_t cudaFree(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  return on_gpu(device(), [&] { return cuMemFree(address_of(pointer)); });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  auto* const memory = new std::byte[size];
  const std::scoped_lock lock(registry().mutex);
  registry().pinned.emplace_back(memory, size);
  return answer(pointer, memory);
}

cudaError_t cudaFreeHost(void* pointer) {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().pinned, [&](const auto& block) { return block.first == pointer; });
  delete[] static_cast<std::byte*>(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const cudaMemoryType on_host = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return answer(attributes,
                {.type = is_device_address(pointer) ? cudaMemoryTypeDevice : on_host, .device = device()});
}

/// Only a copy between a GPU and pinned memory, or within a GPU, leaves the host free.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return on_stream(stream, [&] {
    if (!is_device_address(to)) {
      const CUresult result = cuMemcpyDtoHAsync(to, address_of(from), size, stream);
      if (!is_pinned(to)) stream_of(stream).synchronize();
      return result;
    }
    if (is_device_address(from)) return cuMemcpyDtoDAsync(address_of(to), address_of(from), size, stream);
    if (is_pinned(from)) return cuMemcpyHtoDAsync(address_of(to), from, size, stream);
    const std::string staged(static_cast<const char*>(from), size);
    stream_of(stream).enqueue([=] { std::memcpy(resolve(to, size), staged.data(), size); });
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return on_gpu(device(), [&] { return cuStreamCreateWithPriority(stream, flags, priority); });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return answer(priority, stream == nullptr ? 0 : stream->priority);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return on_stream(stream, [&] { return cuStreamQuery(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_stream(stream, [&] { return cuStreamSynchronize(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return on_stream(stream, [&] { return cuStreamWaitEvent(stream, event, flags); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/, const cudaGraphEdgeData** /*edges*/,
                                     size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return on_stream(stream, [&] { return cuLaunchHostFunc(stream, function, data); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return on_gpu(device(), [&] { return cuEventCreate(event, CU_EVENT_DISABLE_TIMING); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return static_cast<cudaError_t>(cuEventDestroy(event)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return static_cast<cudaError_t>(cuEventQuery(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return on_stream(stream, [&] { return cuEventRecord(event, stream); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

/// DDP asks for its statistics. The emulation keeps no time.
cudaError_t cudaEventElapsedTime(float* time, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  return answer(time, 0);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  trace(device(), "cuEventSynchronize");
  while (cuEventQuery(event) == CUDA_ERROR_NOT_READY) std::this_thread::yield();
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
