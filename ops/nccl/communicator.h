#pragma once

#include "ops/base/home_thread.h"
#include "ops/cuda/gpu.h"
#include "ops/nccl/api.h"

namespace hvd::ops::nccl {

/// A non-blocking NCCL communicator. One thread at a time uses it. After an error it can only be aborted.
class Communicator {
 public:
  /// `check` is called during long waits.
  Communicator(Api api, cuda::SharedGpu gpu, int size, int position, Check check);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { abort(); }

  const Api& api() const { return api_; }
  const cuda::Gpu& gpu() const { return *gpu_; }
  int size() const { return size_; }
  int position() const { return position_; }

  /// All members call this together, with one id.
  void connect(const UniqueId& id);

  /// Runs `calls`, which may `queue` any number of operations. Returns once they are on the GPU's stream.
  void group(const std::function<void()>& calls);
  template <class Function, class... Args>
  void queue(const Function& function, Args... args) {
    require(function.name, function.call(args..., handle_, gpu_->stream()));
  }

  /// Throws if NCCL has met an error in the background.
  void check_health() const;

  /// Lets the peers receive what was sent, and frees it. Call it on all members, once their streams are idle.
  void close(const Check& check);
  /// Starts making its kernels give up, and returns. The destructor waits for that.
  void abort();

 private:
  /// Runs `calls` on the home thread, and waits for them.
  void at_home(const std::function<void()>& calls);
  void require(const char* what, Result result) const;
  bool is_settled(const char* what) const;

  Api api_;
  cuda::SharedGpu gpu_;
  int size_;
  int position_;
  Check check_;
  ncclComm* handle_ = nullptr;
  /// Many versions of NCCL keep an unfinished non-blocking call in the calling thread's own storage until
  /// that communicator's next call. So the thread must live as long, and must serve no other communicator,
  /// such as those of torch.distributed.
  HomeThread home_{"hvd-nccl"};
};

}  // namespace hvd::ops::nccl
