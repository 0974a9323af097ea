#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>

#include "ops/base/thread.h"

namespace hvd::ops::nccl {

/// The one thread that makes a communicator's calls.
///
/// Many versions of NCCL keep an unfinished non-blocking call in the calling thread's own storage until that
/// communicator's next call. So the thread must live as long, and must serve no other communicator, such as
/// those of torch.distributed.
class HomeThread {
 public:
  HomeThread() = default;
  HomeThread(const HomeThread&) = delete;
  HomeThread& operator=(const HomeThread&) = delete;

  /// Finishes what was posted.
  ~HomeThread() {
    post([this] { ended_ = true; });
    thread_.join();
  }

  std::future<void> post(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    posted_.notify_one();
    return queue_.emplace_back(std::move(work)).get_future();
  }

 private:
  void serve() {
    while (!ended_) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [this] { return !queue_.empty(); });
      std::packaged_task<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::packaged_task<void()>> queue_;
  bool ended_ = false;
  std::thread thread_ = start_thread("hvd-nccl", [this] { serve(); });
};

}  // namespace hvd::ops::nccl
