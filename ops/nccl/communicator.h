#pragma once

#include <atomic>

#include "ops/base/home_thread.h"
#include "ops/cuda/gpu.h"
#include "ops/nccl/api.h"

namespace hvd::ops::nccl {

/// An NCCL communicator. One thread at a time uses it, but another may call `check_health` and `abort` while
/// that one is blocked in a launch. After an error it can only be aborted.
///
/// From NCCL 2.22 on it is a blocking communicator, since a non-blocking one starts a thread for each launch
/// from 2.23 on. Before 2.22 it is non-blocking, since a blocked call could not be aborted safely. Either way
/// the caller's own thread launches a collective. NCCL_COMM_BLOCKING overrides the choice.
class Communicator {
 public:
  /// `check` is called during long waits.
  Communicator(Api api, cuda::SharedGpu gpu, int size, int position, Check check);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Aborts it unless it has ended, and waits for NCCL, which may never return if the GPU hangs.
  ~Communicator();

  const Api& api() const { return api_; }
  const cuda::Gpu& gpu() const { return *gpu_; }
  int size() const { return size_; }
  int position() const { return position_; }

  /// All members call this together, with one id.
  void connect(const UniqueId& id);

  /// Runs `calls`, which may `queue` any number of collectives. Returns once they are on the GPU's stream.
  void group(const std::function<void()>& calls);
  /// The same for sends and receives.
  void exchange(const std::function<void()>& calls);
  template <class Function, class... Args>
  void queue(const Function& function, Args... args) {
    require(function.name, function.call(args..., handle_, gpu_->stream()));
  }

  /// Throws if NCCL has met an error in the background.
  void check_health() const;

  /// Starts to let the peers receive what was sent, and to free it. Call it on all members, once their
  /// streams are idle. NCCL may take seconds.
  void close();
  /// Starts to make its kernels and a blocked call give up, and to free it.
  void abort();
  /// Whether NCCL is through with `close` or `abort`.
  bool has_ended() const { return has_ended_; }

 private:
  bool is_blocking() const;
  void launch(const std::function<void()>& calls);
  void launch_at_home(const std::function<void()>& calls);
  /// Runs `calls`, which use the handle, unless an abort has begun.
  void use_handle(const std::function<void()>& calls);
  void finalize_and_destroy();
  void run_abort();
  void require(const char* what, Result result) const;
  bool is_settled(const char* what) const;

  Api api_;
  cuda::SharedGpu gpu_;
  int size_;
  int position_;
  Check check_;
  Config config_;
  /// NCCL sets it early in the call that makes the communicator, so that this call can be aborted too.
  ncclComm* handle_ = nullptr;
  /// Held during each call that an abort may interrupt.
  std::mutex in_call_;
  bool defers_launches_ = false;
  /// Some versions hang if two threads ask a non-blocking communicator for its state.
  bool is_home_busy_ = false;
  /// Whoever sets it frees the handle.
  std::atomic<bool> is_ending_ = false;
  std::atomic<bool> has_ended_ = false;
  std::thread aborter_;
  /// Makes and closes the communicator, which takes long. It also makes each call that NCCL may finish in the
  /// background: many versions keep such a call in the calling thread's own storage until the communicator's
  /// next call, so the thread must live as long, and must serve no other communicator.
  HomeThread home_{"hvd-nccl"};
};

}  // namespace hvd::ops::nccl
