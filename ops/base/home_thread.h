#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>

#include "ops/base/thread.h"

namespace hvd::ops {

/// The one thread that makes a library's calls, in the order in which they are posted.
class HomeThread {
 public:
  explicit HomeThread(const char* name) : thread_(start_thread(name, [this] { serve(); })) {}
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
  std::thread thread_;
};

}  // namespace hvd::ops
