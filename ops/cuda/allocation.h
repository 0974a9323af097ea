#pragma once

#include "ops/cuda/gpu.h"

namespace hvd::ops::cuda {

/// Memory for the work of a GPU's own stream: from the framework's allocator if there is one, and else from
/// the GPU's pool. Both allocate and free in stream order. Only the driver makes one.
class Allocation {
 public:
  enum class Use : uint8_t {
    /// It may be destroyed as soon as the last work that uses it has been queued. If the GPU is full, it
    /// spills to pinned host memory: the other ranks may be in the collective already, and cannot be told.
    kBuffer,
    /// It has no `data` if the GPU is full. A block of the framework's belongs to the caller's stream, as if
    /// the caller had made it, so that stream must wait for the work before the block is dropped.
    kResult,
  };

  Allocation(SharedGpu gpu, size_t size, Use use = Use::kBuffer);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  std::byte* data() const { return data_; }
  /// Null unless the memory is the framework's.
  const std::shared_ptr<void>& block() const { return block_; }
  /// The stream in whose order it will be freed.
  Stream stream() const { return stream_; }
  /// Has the pool's memory freed in the order of `stream`, which must already wait for all earlier uses of
  /// it.
  void move_to(Stream stream) {
    if (!block_) stream_ = stream;
  }

 private:
  /// These two are false if no allocator can be asked.
  bool take_block(size_t size, Stream stream);
  bool take_callers_block(size_t size);
  void take_from_pool(size_t size);
  void spill(size_t size);

  SharedGpu gpu_;
  Use use_;
  Stream stream_;
  std::byte* data_ = nullptr;
  std::shared_ptr<void> block_;
  bool is_pooled_ = false;
};

}  // namespace hvd::ops::cuda
