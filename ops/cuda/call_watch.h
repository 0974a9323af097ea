#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace hvd::ops::cuda {

/// Runs a callback on a thread of its own while another thread is blocked in CUDA or NCCL.
///
/// Their calls take microseconds as a rule, so none is worth a hand-off. But a launch blocks while NCCL
/// connects to a peer or the GPU's queue is full, and for ever if that peer is dead. The blocked thread
/// cannot return from its call during the callback, so the callback may use whatever that thread owns.
class CallWatch {
 public:
  /// While it lives, `watch` sees the calls of this thread. One thread at a time may be watched.
  class Watched {
   public:
    explicit Watched(CallWatch& watch);
    Watched(const Watched&) = delete;
    Watched& operator=(const Watched&) = delete;
    ~Watched();

   private:
    CallWatch* outer_;
  };

  /// Marks calls of CUDA or NCCL. Until it ends, the thread must touch nothing that the callback uses.
  class Call {
   public:
    Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

   private:
    CallWatch* watch_;
  };

  /// `while_blocked` runs once in each check interval of a long call. It must not throw or call CUDA.
  explicit CallWatch(std::function<void()> while_blocked) : while_blocked_(std::move(while_blocked)) {}
  CallWatch(const CallWatch&) = delete;
  CallWatch& operator=(const CallWatch&) = delete;
  ~CallWatch() { stop(); }

  /// The thread runs only between these two. Either may be repeated.
  void start();
  void stop();

 private:
  void run();

  const std::function<void()> while_blocked_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_stopping_ = false;
  bool is_in_call_ = false;
  uint64_t calls_ = 0;
  std::thread thread_;
};

}  // namespace hvd::ops::cuda
