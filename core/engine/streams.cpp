#include "core/engine/streams.h"

#include "ops/cuda/allocation.h"

namespace hvd::core {
namespace {

void wait_on(const Operation& operation, Stream stream) {
  StreamEvents* events = operation.events.get();
  if (events == nullptr || !events->finished) return;
  events->finished->hold_back(stream);
  if (stream == events->producer) events->producer_follows = true;
}

}  // namespace

bool uses_tensors(const Operation& operation) {
  if (!operation.is_done()) return true;
  const StreamEvents* events = operation.events.get();
  return events != nullptr && events->finished && !events->producer_follows &&
         !events->finished->has_passed();
}

const ops::cuda::SharedGpu& Streams::open(int index) {
  if (has_gpu()) return gpu_;
  const std::scoped_lock lock(opening_);
  if (!gpu_) gpu_ = std::make_shared<const ops::cuda::Gpu>(index, allocator_);
  has_gpu_ = true;
  return gpu_;
}

const ops::cuda::SharedGpu& Streams::gpu() {
  if (has_gpu()) return gpu_;
  const int preferred = preferred_;
  return open(preferred >= 0 ? preferred : local_rank_ % ops::cuda::count_gpus());
}

std::shared_ptr<StreamEvents> Streams::make_events(std::span<const Tensor> inputs,
                                                   std::span<const Tensor> outputs,
                                                   std::optional<Stream> given) {
  bool any = false;
  for (const std::span<const Tensor> tensors : {inputs, outputs}) {
    for (const Tensor& tensor : tensors) {
      if (tensor.device != Device::kCuda) continue;
      any = true;
      if (open(tensor.gpu)->index() == tensor.gpu) continue;
      fail(ErrorCode::kInvalidArgument, "this tensor is on cuda:", tensor.gpu,
           ", but this rank works with cuda:", gpu_->index(),
           ", and a rank has one GPU. Move the tensor, or pass the local rank to your ",
           "framework's set_device() before the first collective.");
    }
  }
  if (!any) return nullptr;
  const Stream stream = given ? *given : current();
  if (gpu_->is_capturing(stream)) {
    fail(ErrorCode::kUnsupported,
         "a collective cannot be captured in a CUDA graph. Call it outside the capture.");
  }
  return std::make_shared<StreamEvents>(gpu_, stream, given.has_value());
}

void Streams::hand_over(const Operation& operation) {
  const Stream stream = operation.events->is_given ? operation.events->producer : current();
  wait_on(operation, stream);
  for (const ops::OwnedTensor& result : operation.results) {
    if (result.device_memory) result.device_memory->move_to(stream);
  }
}

void Streams::release_to(const Operation& operation, Stream stream) noexcept {
  if (!operation.is_done()) return;
  try {
    wait_on(operation, stream);
  } catch (const Error&) {  // Destructors call this, and a GPU that has failed touches no tensor any more.
  }
}

void Streams::release_to_producer(const Operation& operation) noexcept {
  const StreamEvents* events = operation.events.get();
  if (events != nullptr && !events->producer_follows) release_to(operation, events->producer);
}

void Streams::follow(Stream other, Stream stream) {
  if (other == stream) return;
  ops::cuda::Event(gpu(), other).hold_back(stream);
}

}  // namespace hvd::core
