#include "ops/cuda/call_watch.h"

#include "ops/base/thread.h"
#include "ops/base/waiter.h"

namespace hvd::ops::cuda {
namespace {

/// Null within a call too, so that a nested call counts as part of the outer one.
thread_local CallWatch* watch_of_thread = nullptr;

}  // namespace

CallWatch::Watched::Watched(CallWatch& watch) : outer_(std::exchange(watch_of_thread, &watch)) {}

CallWatch::Watched::~Watched() { watch_of_thread = outer_; }

CallWatch::Call::Call() : watch_(std::exchange(watch_of_thread, nullptr)) {
  if (watch_ == nullptr) return;
  const std::scoped_lock lock(watch_->mutex_);
  watch_->is_in_call_ = true;
  ++watch_->calls_;
}

CallWatch::Call::~Call() {
  if (watch_ == nullptr) return;
  watch_of_thread = watch_;
  const std::scoped_lock lock(watch_->mutex_);
  watch_->is_in_call_ = false;
}

void CallWatch::start() {
  if (!thread_.joinable()) thread_ = start_thread("hvd-gpu-watch", [this] { run(); });
}

void CallWatch::stop() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  stopped_.notify_one();
  thread_.join();
  is_stopping_ = false;
}

void CallWatch::run() {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = 0;
       !stopped_.wait_for(lock, Waiter::kCheckInterval, [this] { return is_stopping_; });) {
    if (std::exchange(seen, calls_) == calls_ && is_in_call_) while_blocked_();
  }
}

}  // namespace hvd::ops::cuda
