// CUDA tensors through the plain API, on the emulation in tests/cuda/emulator. Its streams run late, so a
// missing wait gives a wrong value.

#include <cuda.h>
#include <hvdcpp/hvdcpp.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <thread>

// With any argument, it gives the runtime an allocator.
// NOLINTNEXTLINE(bugprone-exception-escape): that fails the test, as it should.
int main(int argc, char** /*argv*/) {
  CUstream stream = nullptr;
  bool is_full = false;
  void* last_block = nullptr;
  const auto allocate = [&](size_t size, int /*gpu*/, CUstream user) {
    if (is_full) throw std::bad_alloc();
    cuMemAlloc(reinterpret_cast<CUdeviceptr*>(&last_block), size);
    return std::shared_ptr<void>(
        last_block, [user](void* block) { cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(block), user); });
  };
  hvd::Options options{.current_stream = [&](int /*gpu*/) { return stream; }};
  if (argc > 1) options.allocate_on_gpu = allocate;
  hvd::Runtime runtime(options);
  const int gpu = runtime.local_rank();
  CUcontext context = nullptr;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, gpu);
  cuCtxPushCurrent(context);
  cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);

  const std::array own = {runtime.rank() + 1, 10};
  CUdeviceptr address = 0;
  cuMemAlloc(&address, sizeof(own));
  cuLaunchHostFunc(
      stream, [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(200)); }, nullptr);
  cuMemcpyHtoDAsync(address, own.data(), sizeof(own), stream);

  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is the driver's type for an address.
  const hvd::TensorView tensor(reinterpret_cast<int*>(address), {2}, {}, hvd::Device::cuda(gpu));
  runtime.allreduce(tensor, {.op = hvd::Op::kSum});
  try {
    is_full = runtime.rank() == 1;
    runtime.allgather(tensor);
  } catch (const hvd::OutOfMemoryError& error) {
    std::printf("full: %s\n", error.what());
  }
  is_full = false;
  const hvd::Tensor all = runtime.allgather_async(tensor).wait();
  if (all.data() == last_block && all.owner().get() == last_block)
    std::puts("the block is the application's");

  std::array<int, 4> seen{};
  cuMemcpyDtoHAsync(seen.data(), reinterpret_cast<CUdeviceptr>(all.data()), sizeof(seen), stream);
  cuStreamSynchronize(stream);
  std::printf("gpu %d: %d %d %d %d\n", all.device().gpu, seen[0], seen[1], seen[2], seen[3]);
}
