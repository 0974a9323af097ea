#include "ops/cuda/allocation.h"

#include <algorithm>

namespace hvd::ops::cuda {

Allocation::Allocation(SharedGpu gpu, size_t size, Use use)
    : gpu_(std::move(gpu)), use_(use), stream_(gpu_->stream()) {
  const Gpu::Scope scope(*gpu_);
  size = std::max<size_t>(size, 1);
  if (!(use == Use::kResult ? take_callers_block(size) : take_block(size, gpu_->stream()))) {
    take_from_pool(size);
  } else if (data_ == nullptr && use == Use::kBuffer) {
    // What is idle between a stream's tensors is for that stream alone. This costs the caller its overlap.
    take_callers_block(size);
  }
  if (data_ == nullptr && use == Use::kBuffer) spill(size);
}

bool Allocation::take_block(size_t size, Stream stream) {
  auto block = gpu_->allocator_ ? gpu_->allocator_(size, gpu_->index(), stream) : std::nullopt;
  if (!block) return false;
  gpu_->keeps_stream_ = true;
  stream_ = stream;
  block_ = std::move(*block);
  data_ = static_cast<std::byte*>(block_.get());
  return true;
}

bool Allocation::take_callers_block(size_t size) {
  Caller& caller = *gpu_->caller_;
  // A capture may have begun since the submission. The block and the collective would become part of its
  // graph.
  if (!gpu_->allocator_ || gpu_->is_capturing(caller.stream) || !take_block(size, caller.stream))
    return false;
  if (data_ == nullptr) return true;
  // The block may have been freed after the submission, with work on it still queued.
  const auto freed = std::make_shared<const Event>(gpu_, caller.stream);
  freed->hold_back(gpu_->stream());
  if (!caller.awaited) caller.awaited = freed;
  return true;
}

void Allocation::take_from_pool(size_t size) {
  std::byte* data = nullptr;
  const Result result = driver().allocate.call(&data, size, gpu_->pool_, stream_);
  if (result == kOutOfMemory) return;
  if (result != kSuccess) fail_call(driver().allocate.name, result);
  data_ = data;
  is_pooled_ = true;
}

// With unified addressing, the GPU reaches pinned memory by the host's address.
void Allocation::spill(size_t size) {
  void* pinned = nullptr;
  if (driver().allocate_pinned.call(&pinned, size) != kSuccess) {
    fail(ErrorCode::kSystem, "cuda:", gpu_->index(), " is out of memory, and so is its host: neither has ",
         size, " bytes for a collective's buffer. Pass contiguous tensors, or smaller ones");
  }
  gpu_->spilled_.push_back(pinned);
  data_ = static_cast<std::byte*>(pinned);
}

// NOLINTNEXTLINE(bugprone-exception-escape): driver() throws only while it loads, before any Gpu exists.
Allocation::~Allocation() {
  const Gpu::Scope scope(*gpu_);
  if (is_pooled_) driver().free.call(data_, stream_);
  if (block_ && use_ == Use::kBuffer && stream_ != gpu_->stream()) {
    try {
      Event(gpu_, gpu_->stream()).hold_back(stream_);
    } catch (const Error&) {  // A GPU that has failed runs nothing more.
    }
  }
  block_.reset();
}

}  // namespace hvd::ops::cuda
