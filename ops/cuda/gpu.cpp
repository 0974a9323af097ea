#include "ops/cuda/gpu.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "ops/cuda/polling.h"

namespace hvd::ops::cuda {
namespace {

constexpr const char* kPtx =
#include "kernels_ptx.inc"
    ;

/// What the pool keeps between steps. With less, each step would map its fusion buffers anew.
constexpr uint64_t kPoolReserve = uint64_t{256} << 20;

/// The streams of runtimes that have ended, each with a reference to its context. torch keeps cached blocks
/// under their stream, and may synchronise it when it frees them. The next runtime gets them both.
class KeptStreams {
 public:
  static KeptStreams& of_process() {
    static auto* const kStreams = new KeptStreams;
    return *kStreams;
  }

  void keep(int gpu, Stream stream) {
    const std::scoped_lock lock(mutex_);
    streams_.emplace(gpu, stream);
  }

  /// Null if there is none.
  Stream take(int gpu) {
    const std::scoped_lock lock(mutex_);
    const auto entry = streams_.extract(gpu);
    return entry ? entry.mapped() : nullptr;
  }

 private:
  std::mutex mutex_;
  std::multimap<int, Stream> streams_;
};

}  // namespace

// Destructors use a scope too, so it cannot throw. If it fails, so does the call that it is made for.
Gpu::Scope::Scope(const Gpu& gpu) : pushed_(driver().push_context.call(gpu.context_) == kSuccess) {
  driver().exchange_capture_mode.call(&capture_mode_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): driver() throws only while it loads, before any Gpu exists.
Gpu::Scope::~Scope() {
  driver().exchange_capture_mode.call(&capture_mode_);
  CUctx_st* popped = nullptr;
  if (pushed_) driver().pop_context.call(&popped);
}

Gpu::Gpu(int index, Allocator allocator) : index_(index), allocator_(std::move(allocator)) {
  if (const int count = count_gpus(); index < 0 || index >= count) {
    fail(ErrorCode::kInvalidArgument, "there is no cuda:", index, ": this process sees ", count,
         " GPUs. Check CUDA_VISIBLE_DEVICES.");
  }
  try {
    acquire();
  } catch (const Error& error) {
    release();
    fail(ErrorCode::kSystem, "cannot use cuda:", index, ": ", error.what(),
         ". It needs compute capability 7.0 or later, memory pools and some free memory.");
  }
}

void Gpu::acquire() {
  const Driver& cuda = driver();
  cuda.get_device(&device_, index_);
  cuda.retain_context(&context_, device_);
  const Scope scope(*this);

  stream_ = KeptStreams::of_process().take(index_);
  keeps_stream_ = stream_ != nullptr;
  if (keeps_stream_) {
    cuda.release_context(device_);  // It came with a reference.
  } else {
    int lowest = 0;
    int highest = 0;
    cuda.get_priority_range(&lowest, &highest);
    cuda.create_stream(&stream_, kStreamNonBlocking, highest);
  }

  const PoolProperties properties{.device = device_};
  cuda.create_pool(&pool_, &properties);
  uint64_t reserve = kPoolReserve;
  cuda.set_pool_attribute(pool_, kPoolReleaseThreshold, &reserve);

  // Loading a kernel may wait for the device, so all are loaded before NCCL's can be waiting there.
  cuda.load_module(&module_, kPtx);
  cuda.get_function(&convert_integers_, module_, "hvd_convert_integers");
  cuda.get_function(&convert_floats_, module_, "hvd_convert_floats");
  cuda.get_function(&convert_doubles_, module_, "hvd_convert_doubles");
  cuda.get_function(&copy_strided_, module_, "hvd_copy_strided");
  cuda.get_function(&fill_, module_, "hvd_fill");
}

void Gpu::release() {
  if (context_ == nullptr) return;
  const Driver& cuda = driver();
  {
    const Scope scope(*this);
    for (CUevent_st* event : spare_events_) cuda.destroy_event.call(event);
    if (module_ != nullptr) cuda.unload_module.call(module_);
    if (pool_ != nullptr) cuda.destroy_pool.call(pool_);
    for (void* pinned : spilled_) cuda.free_pinned.call(pinned);
    if (keeps_stream_) return KeptStreams::of_process().keep(index_, stream_);
    if (stream_ != nullptr) cuda.destroy_stream.call(stream_);
  }
  cuda.release_context.call(device_);
}

Uuid Gpu::uuid() const {
  Uuid uuid{};
  driver().get_uuid(&uuid, device_);
  return uuid;
}

bool Gpu::is_capturing(Stream stream) const {
  const Scope scope(*this);
  int status = kNotCapturing;
  driver().get_capture_status(stream, &status);
  return status != kNotCapturing;
}

void Gpu::launch(CUfunc_st* kernel, unsigned blocks, const void* arguments) const {
  const Scope scope(*this);
  void* parameter = const_cast<void*>(arguments);
  driver().launch(kernel, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream_, &parameter, nullptr);
}

void Gpu::launch(unsigned blocks, const ConvertArguments& arguments) const {
  const Scalar widest = std::max(arguments.conversion.from, arguments.conversion.to);
  launch(widest == Scalar::kFloat64   ? convert_doubles_
         : widest >= Scalar::kFloat16 ? convert_floats_
                                      : convert_integers_,
         blocks, &arguments);
}

void Gpu::launch(unsigned blocks, const CopyArguments& arguments) const {
  launch(copy_strided_, blocks, &arguments);
}

void Gpu::launch(unsigned blocks, const FillArguments& arguments) const { launch(fill_, blocks, &arguments); }

void Gpu::copy(const std::byte* from, std::byte* to, size_t size) const {
  if (from == to || size == 0) return;
  const Scope scope(*this);
  driver().copy_on_device(to, from, size, stream_);
}

void Gpu::send(ConstBytes from, std::byte* to) const {
  // Up to this size, CUDA takes pageable memory along with the call, and does not wait for the stream.
  constexpr size_t kLongestInlineCopy = size_t{64} << 10;
  const Scope scope(*this);
  for (size_t done = 0; done < from.size(); done += kLongestInlineCopy) {
    driver().copy_to_device(to + done, &from[done], std::min(kLongestInlineCopy, from.size() - done),
                            stream_);
  }
}

void Gpu::download(ConstBytes from, std::byte* to) const {
  if (from.empty()) return;
  const Scope scope(*this);
  driver().copy_to_host(to, from.data(), from.size(), stream_);
  driver().synchronize_stream(stream_);
}

void Gpu::upload(const std::byte* from, Bytes to) const {
  if (to.empty()) return;
  const Scope scope(*this);
  driver().copy_to_device(to.data(), from, to.size(), stream_);
  driver().synchronize_stream(stream_);
}

void Gpu::drain(const Check& check) const {
  poll_until([this] { return is_idle(); }, check);
}

void Gpu::free_spilled(const Check& check) const {
  drain(check);
  const Scope scope(*this);
  for (void* pinned : std::exchange(spilled_, {})) driver().free_pinned(pinned);
}

bool Gpu::is_idle() const {
  const Scope scope(*this);
  const Result result = driver().query_stream.call(stream_);
  // A program that exits without a shutdown may get here after CUDA's own exit handler.
  if (result == kDeinitialized) return true;
  if (result != kSuccess && result != kNotReady) fail_call(driver().query_stream.name, result);
  return result == kSuccess;
}

CUevent_st* Gpu::take_event() const {
  CUevent_st* event = nullptr;
  if (const std::scoped_lock lock(events_mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  if (event == nullptr) driver().create_event(&event, kEventDisableTiming);
  return event;
}

// A stream that waits for the event keeps to the point that it stood for then, so it may be recorded again.
void Gpu::put_back(CUevent_st* event) const {
  const std::scoped_lock lock(events_mutex_);
  spare_events_.push_back(event);
}

Event::Event(SharedGpu gpu, Stream stream) : gpu_(std::move(gpu)) {
  const Gpu::Scope scope(*gpu_);
  event_ = gpu_->take_event();
  if (const Result result = driver().record_event.call(event_, stream); result != kSuccess) {
    gpu_->put_back(event_);
    fail_call(driver().record_event.name, result);
  }
}

Event::~Event() { gpu_->put_back(event_); }

void Event::hold_back(Stream stream) const {
  const Gpu::Scope scope(*gpu_);
  driver().wait_event(stream, event_, 0);
}

bool Event::has_passed() const {
  const Gpu::Scope scope(*gpu_);
  return driver().query_event.call(event_) != kNotReady;  // A device that has failed runs nothing more.
}

}  // namespace hvd::ops::cuda
