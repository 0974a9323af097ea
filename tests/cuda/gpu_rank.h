#pragma once

#include <cuda.h>
#include <gmock/gmock.h>

#include <cstring>
#include <deque>
#include <future>

#include "tests/cuda/emulator/control.h"
#include "tests/support/errors.h"
#include "tests/support/ranks.h"

namespace hvd::test {

using namespace core;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

inline CUdeviceptr address_of(const Tensor& tensor) { return reinterpret_cast<CUdeviceptr>(tensor.data); }

/// Holds a stream up, like a long kernel. If the host waits for that stream meanwhile, the test fails.
class Gate {
 public:
  explicit Gate(CUstream stream) { cuLaunchHostFunc(stream, stall, new std::future(opened_.get_future())); }

  /// The stream goes on a little later, by when all that fails to wait for it has run.
  void open() { opened_.set_value(); }

 private:
  static void stall(void* data) {
    const std::unique_ptr<std::future<void>> opened(static_cast<std::future<void>*>(data));
    EXPECT_EQ(opened->wait_for(std::chrono::seconds(5)), std::future_status::ready)
        << "the host waited for the GPU";
    std::this_thread::sleep_for(std::chrono::milliseconds(40));
  }

  std::promise<void> opened_;
};

/// Chooses how the emulated NCCL behaves, for as long as it lives.
class ChosenNccl {
 public:
  explicit ChosenNccl(emulator::NcclTraits traits) { emulator::set_nccl_traits(std::move(traits)); }
  ChosenNccl(const ChosenNccl&) = delete;
  ChosenNccl& operator=(const ChosenNccl&) = delete;
  ~ChosenNccl() { emulator::set_nccl_traits({}); }
};

using OnWarning = std::function<void(const std::string&)>;

/// A runtime, and the framework around it: a GPU's context, two streams, and memory that lives to the end.
class GpuRank {
 public:
  GpuRank(const Launch& launch, int gpu, Options options = {}, OnWarning on_warning = {})
      : rank(launch.rank), size(launch.size), gpu(gpu) {
    CUcontext context = nullptr;
    cuDevicePrimaryCtxRetain(&context, gpu);
    cuCtxPushCurrent(context);
    cuStreamCreateWithPriority(&main, CU_STREAM_NON_BLOCKING, 0);
    cuStreamCreateWithPriority(&side, CU_STREAM_NON_BLOCKING, 0);
    current = main;
    options.current_stream = [this](int /*gpu*/) { return current; };
    options.log = [this, also = std::move(on_warning)](core::LogLevel, const std::string& text) {
      warnings.push_back(text);
      if (also) also(text);
    };
    options.may_exit = false;
    emulator::take_trace(gpu);
    runtime = std::make_unique<Runtime>(launch, options);
    // Only the runtime's own pushes may serve its calls, on this thread too.
    cuCtxPopCurrent(&context_);
  }

  ~GpuRank() {
    runtime.reset();
    cuStreamDestroy(main);
    cuStreamDestroy(side);
    for (const CUdeviceptr address : allocations_) cuMemFree(address);
    cuDevicePrimaryCtxRelease(gpu);
  }

  /// A copy of a dense CPU tensor on the GPU, written in the current stream.
  Tensor upload(Tensor tensor) {
    const std::byte* values = tensor.data;
    in_context([&] { cuMemAlloc(&allocations_.emplace_back(), tensor.size_bytes() + 1); });
    tensor.data = reinterpret_cast<std::byte*>(allocations_.back());  // NOLINT(performance-no-int-to-ptr)
    tensor.device = Device::kCuda;
    tensor.gpu = gpu;
    write(tensor, values);
    return tensor;
  }
  Tensor upload(Floats values) { return upload(view_of(values)); }

  void write(const Tensor& tensor, const void* values) {
    if (tensor.size_bytes() == 0) return;
    const std::string& kept = sources_.emplace_back(static_cast<const char*>(values), tensor.size_bytes());
    in_context([&] { cuMemcpyHtoDAsync(address_of(tensor), kept.data(), kept.size(), current); });
  }
  void write(const Tensor& tensor, const Floats& values) { write(tensor, values.data()); }

  /// What the current stream sees.
  template <class T = float>
  std::vector<T> read(const Tensor& tensor) {
    std::vector<T> values(tensor.size_bytes() / sizeof(T));
    in_context([&] {
      if (!values.empty()) cuMemcpyDtoHAsync(values.data(), address_of(tensor), tensor.size_bytes(), current);
      cuStreamSynchronize(current);
    });
    return values;
  }

  Gate stall(CUstream stream) {
    std::optional<Gate> gate;
    in_context([&] { gate.emplace(stream); });
    return std::move(*gate);
  }

  Handle perform(Collective collective) const { return test::perform(*runtime, std::move(collective)); }

  float sum(float value, int set = kGlobalSet) {
    const Tensor tensor = upload({value});
    perform({.inputs = {tensor}, .set = set});
    return read(tensor)[0];
  }

  /// Makes the communicator, so that the trace holds only what follows.
  void warm_up() {
    sum(0);
    trace();
  }

  std::vector<std::string> trace() const { return emulator::take_trace(gpu); }

  void in_context(const std::function<void()>& calls) {
    cuCtxPushCurrent(context_);
    calls();
    cuCtxPopCurrent(&context_);
  }

  const int rank;
  const int size;
  const int gpu;
  CUstream main = nullptr;
  CUstream side = nullptr;
  CUstream current = nullptr;
  std::vector<std::string> warnings;
  std::unique_ptr<Runtime> runtime;

 private:
  CUcontext context_ = nullptr;
  std::vector<CUdeviceptr> allocations_;
  std::deque<std::string> sources_;
};

/// How a test's ranks reach each other.
struct Cluster {
  int size = 2;
  bool shares_one_gpu = false;
  Options options;
  OnWarning on_warning;
};

inline void on_gpus(const Cluster& cluster, const std::function<void(GpuRank&)>& body) {
  const std::string job = unique_job();
  on_threads(cluster.size, [&](int rank) {
    GpuRank self(launch_of(job, rank, cluster.size), cluster.shares_one_gpu ? 0 : rank, cluster.options,
                 cluster.on_warning);
    body(self);
    self.runtime->barrier();
  });
}

inline void on_gpus(const std::function<void(GpuRank&)>& body) { on_gpus({}, body); }

}  // namespace hvd::test
