// The calls of cuda.h that the runtime and the tests make. The real header gives each its name and signature.

#include <sys/utsname.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <future>
#include <map>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/cuda/emulator/control.h"
#include "tests/cuda/emulator/device.h"

struct CUctx_st {
  int gpu = 0;
  int users = 0;
  CUstream_st* default_stream = nullptr;
};

/// Invalid until it is recorded, and then it counts as passed.
struct CUevent_st {
  std::shared_future<void> passed;
};

struct CUmemPoolHandle_st {
  int gpu;
};

struct CUmod_st {
  std::string ptx;
};

namespace hvd::emulator {
namespace {

constexpr size_t kMemoryPerGpu = size_t{1} << 30;

std::mutex context_mutex;
std::array<CUctx_st, kGpus> contexts;
thread_local std::vector<CUctx_st*> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::atomic<int> captures = 0;
std::atomic<int> event_count = 0;
/// The streams that were created. `context_mutex` guards it, and it is never destroyed.
auto* const live_streams = new std::set<CUstream>;

/// Counts what is allocated on each GPU. Memory is free from the call on that frees it, as it is in a pool
/// for later work of the same stream.
class MemoryUse {
 public:
  void limit(int gpu, size_t free_bytes) {
    const std::scoped_lock lock(mutex_);
    limits_[gpu] = used_[gpu] + free_bytes;
  }

  CUresult allocate(CUdeviceptr* address, int gpu, size_t size, bool pooled) {
    const std::scoped_lock lock(mutex_);
    if (limits_.contains(gpu) && used_[gpu] + size > limits_[gpu]) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = reserve(gpu, size, pooled);
    used_[gpu] += size;
    blocks_[*address] = {gpu, size};
    return CUDA_SUCCESS;
  }

  void free(CUdeviceptr address) {
    const std::scoped_lock lock(mutex_);
    const auto block = blocks_.extract(address);
    require(!block.empty(), "only allocated memory is freed");
    used_[block.mapped().first] -= block.mapped().second;
  }

 private:
  std::mutex mutex_;
  std::map<int, size_t> limits_;
  std::map<int, size_t> used_;
  std::map<CUdeviceptr, std::pair<int, size_t>> blocks_;
};

MemoryUse& memory_use() {
  static auto* const kUse = new MemoryUse;
  return *kUse;
}

const void* as_pointer(CUdeviceptr address) {
  return reinterpret_cast<const void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

CUresult enqueue(CUstream stream, std::function<void()> task) {
  stream_of(stream).enqueue(std::move(task));
  return CUDA_SUCCESS;
}

template <class T>
CUresult give(T* place, std::type_identity_t<T> value) {
  *place = value;
  return CUDA_SUCCESS;
}

template <class T>
CUresult destroy(T* object) {
  delete object;
  return CUDA_SUCCESS;
}

}  // namespace

int created_events() { return event_count; }
void limit_memory(int gpu, size_t free_bytes) { memory_use().limit(gpu, free_bytes); }

int current_gpu() {
  require(!context_stack.empty(), "the calling thread has a current context");
  return context_stack.back()->gpu;
}

CUstream_st& stream_of(CUstream stream) {
  const int gpu = current_gpu();
  require(stream == nullptr || stream->gpu == gpu, "a stream is used in its own context");
  if (stream != nullptr) return *stream;
  const std::scoped_lock lock(context_mutex);
  if (contexts[gpu].default_stream == nullptr) contexts[gpu].default_stream = new CUstream_st(gpu, 0);
  return *contexts[gpu].default_stream;
}

}  // namespace hvd::emulator

using namespace hvd::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, 12000); }
CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return give(text, "emulated error"); }
CUresult cuDeviceGetCount(int* count) { return give(count, kGpus); }
CUresult cuDeviceGet(CUdevice* device, int gpu) {
  return gpu >= 0 && gpu < kGpus ? give(device, gpu) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice gpu) {
  // GPU 0 of one test host is not GPU 0 of another.
  utsname machine{};
  uname(&machine);
  const std::array<size_t, 2> words{std::hash<std::string_view>()(machine.nodename),
                                    static_cast<size_t>(gpu)};
  return give(uuid, std::bit_cast<CUuuid>(words));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  const std::scoped_lock lock(context_mutex);
  if (contexts.at(gpu).users++ == 0) contexts[gpu].gpu = gpu;
  return give(context, &contexts[gpu]);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice gpu) {
  const std::scoped_lock lock(context_mutex);
  require(contexts.at(gpu).users-- > 0, "a context is released no more often than it was retained");
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned* flags, int* is_active) {
  const std::scoped_lock lock(context_mutex);
  *flags = 0;
  return give(is_active, static_cast<int>(contexts.at(gpu).users > 0));
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const std::scoped_lock lock(context_mutex);
  require(context->users > 0, "only a retained context is made current");
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = &contexts[current_gpu()];
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  return give(highest, kHighestPriority);
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  require(flags == CU_STREAM_NON_BLOCKING, "no stream synchronises with the default stream");
  const std::scoped_lock lock(context_mutex);
  return give(stream, *live_streams->insert(new CUstream_st(current_gpu(), priority)).first);
}

CUresult cuStreamDestroy(CUstream stream) {
  std::unique_lock lock(context_mutex);
  live_streams->erase(stream);
  lock.unlock();
  return destroy(stream);
}

CUresult cuCtxGetDevice(CUdevice* gpu) {
  return context_stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : give(gpu, current_gpu());
}

CUresult cuCtxSynchronize() {
  std::vector<CUevent_st> ends;
  std::unique_lock lock(context_mutex);
  for (CUstream stream : *live_streams) {
    if (stream->gpu == current_gpu() && !stream->is_idle()) cuEventRecord(&ends.emplace_back(), stream);
  }
  lock.unlock();
  for (const CUevent_st& end : ends) end.passed.wait();
  return cuStreamSynchronize(nullptr);
}

CUresult cuStreamQuery(CUstream stream) {
  return stream_of(stream).is_idle() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  trace(current_gpu(), "cuStreamSynchronize");
  stream_of(stream).synchronize();
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  ++captures;
  return give(&stream_of(stream).capturing, true);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* /*graph*/) {
  --captures;
  return give(&stream_of(stream).capturing, false);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status,
              stream_of(stream).capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return enqueue(stream, [=] { function(data); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  require(flags == CU_EVENT_DISABLE_TIMING && current_gpu() >= 0, "events take no time stamps");
  ++event_count;
  return give(event, new CUevent_st);
}

CUresult cuEventDestroy(CUevent event) { return destroy(event); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  require(!stream_of(stream).capturing, "no event is recorded in a capture, which its waiters would join");
  const auto passing = std::make_shared<std::promise<void>>();
  event->passed = passing->get_future();
  return enqueue(stream, [passing] { passing->set_value(); });
}

CUresult cuEventQuery(CUevent event) {
  require(captures == 0 || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL,
          "no thread in the global mode queries an event during a capture");
  const bool pending =
      event->passed.valid() && event->passed.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  return pending ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return enqueue(stream, [passed = event->passed] {
    if (passed.valid()) passed.wait();
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  CUmemPoolProps expected;
  std::memset(&expected, 0, sizeof(expected));
  expected.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  expected.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  expected.location.id = current_gpu();
  const auto* bytes = reinterpret_cast<const char*>(&expected);
  require(std::memcmp(properties, bytes, sizeof(expected)) == 0, "a pool is plain memory of its device");
  return give(pool, new CUmemPoolHandle_st{current_gpu()});
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) { return destroy(pool); }

CUresult cuMemPoolSetAttribute(CUmemoryPool /*pool*/, CUmemPool_attribute attribute, void* /*value*/) {
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool, CUstream stream) {
  if (size > kMemoryPerGpu) return CUDA_ERROR_OUT_OF_MEMORY;
  require(size > 0, "an allocation is not empty");
  if (const CUresult result = memory_use().allocate(address, pool->gpu, size, /*pooled=*/true)) return result;
  return enqueue(stream, [reserved = *address] { commit(reserved); });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  memory_use().free(address);
  return enqueue(stream, [address] { release(address); });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  const CUresult result = memory_use().allocate(address, current_gpu(), size, /*pooled=*/false);
  if (result == CUDA_SUCCESS) commit(*address);
  return result;
}

// The runtime only has the GPU use this memory, so it has a device's address.
CUresult cuMemAllocHost(void** pointer, size_t size) {
  if (size > kMemoryPerGpu) return CUDA_ERROR_OUT_OF_MEMORY;
  trace(current_gpu(), "cuMemAllocHost");
  const CUdeviceptr address = reserve(current_gpu(), size, /*pooled=*/false);
  commit(address);
  return give(pointer, const_cast<void*>(as_pointer(address)));
}

CUresult cuMemFreeHost(void* pointer) {
  release(reinterpret_cast<CUdeviceptr>(pointer));
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  memory_use().free(address);
  release(address);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return enqueue(stream,
                 [=] { std::memcpy(resolve(as_pointer(to), size), resolve(as_pointer(from), size), size); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  // CUDA takes this much along with the call. A longer source may be read at any time.
  const bool is_taken = size <= 64 << 10;
  return enqueue(stream, [=, taken = std::string(static_cast<const char*>(from), is_taken ? size : 0)] {
    std::memcpy(resolve(as_pointer(to), size), is_taken ? taken.data() : from, size);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return enqueue(stream, [=] { std::memcpy(to, resolve(as_pointer(from), size), size); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const std::string ptx = static_cast<const char*>(image);
  // What a V100 under the first driver for CUDA 12 can load.
  if (ptx.find("\n.version 8.0\n.target sm_70\n") == std::string::npos)
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  return give(module, new CUmod_st{ptx});
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const Kernel kernel = find_kernel(name);
  if (kernel == nullptr || module->ptx.find(".entry " + std::string(name) + "(") == std::string::npos) {
    return CUDA_ERROR_NOT_FOUND;
  }
  return give(function, reinterpret_cast<CUfunction>(kernel));
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  if (blocks == 0 || threads == 0 || threads > 1024) return CUDA_ERROR_INVALID_VALUE;
  require(blocks_y * blocks_z * threads_y * threads_z == 1 && shared_bytes == 0 && extra == nullptr,
          "a launch has one dimension and no shared memory");
  reinterpret_cast<Kernel>(function)(stream_of(stream), blocks, threads, parameters[0]);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
