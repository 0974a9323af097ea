#pragma once

#include <atomic>
#include <mutex>
#include <span>

#include "core/engine/operation.h"
#include "core/options.h"
#include "ops/cuda/gpu.h"

namespace hvd::core {

using ops::cuda::Stream;

/// Ties an operation on CUDA tensors to the caller's streams.
struct StreamEvents {
  StreamEvents(const ops::cuda::SharedGpu& gpu, Stream stream, bool is_given)
      : producer(stream), is_given(is_given), ready(std::make_shared<const ops::cuda::Event>(gpu, stream)) {}

  /// The stream that was current at submission, and the point that it had reached.
  const Stream producer;
  /// Whether the submitter has named that stream, which then takes the results too.
  const bool is_given;
  const std::shared_ptr<const ops::cuda::Event> ready;
  /// Marks the end of the operation's work on the GPU. It is set by the time that the operation is done,
  /// which for CUDA tensors only means queued. It stays null if nothing ran.
  std::shared_ptr<const ops::cuda::Event> finished;
  std::atomic<bool> producer_follows = false;
};

/// Whether the tensors' memory must still be kept from reuse. It may be reused by the stream that produced it
/// as soon as that stream waits for the operation.
bool uses_tensors(const Operation& operation);

/// A rank's one GPU, and the events between the caller's streams and the runtime's. No call waits for the
/// device. Thread-safe.
class Streams {
 public:
  Streams(const Options& options, int local_rank)
      : source_(options.current_stream), allocator_(options.gpu_allocator), local_rank_(local_rank) {}

  /// Whether this rank has used a GPU yet.
  bool has_gpu() const { return has_gpu_.load(std::memory_order_acquire); }
  /// That GPU. A rank that reaches join() before it has used one takes the one from `prefer_gpu`, or else the
  /// one with its local rank.
  const ops::cuda::SharedGpu& gpu();
  void prefer_gpu(int index) { preferred_ = index; }

  /// The calling thread's stream.
  Stream current() { return source_ ? source_(gpu()->index()) : nullptr; }

  /// Null if all are CPU tensors. Throws if they are on a GPU that this rank cannot use.
  std::shared_ptr<StreamEvents> make_events(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                                            std::optional<Stream> given);

  /// Makes the current stream wait for an operation that is done. Results from the runtime's own pool will
  /// later be freed in that stream's order.
  void hand_over(const Operation& operation);
  /// Makes `stream` wait for the operation if that is done, so that it may reuse the tensors' memory.
  static void release_to(const Operation& operation, Stream stream) noexcept;
  static void release_to_producer(const Operation& operation) noexcept;
  /// Makes `stream` wait for the work that `other` has now.
  void follow(Stream other, Stream stream);

 private:
  const ops::cuda::SharedGpu& open(int index);

  const StreamSource source_;
  const ops::cuda::Allocator allocator_;
  const int local_rank_;
  std::atomic<int> preferred_ = -1;
  std::mutex opening_;
  std::atomic<bool> has_gpu_ = false;
  ops::cuda::SharedGpu gpu_;
};

}  // namespace hvd::core
