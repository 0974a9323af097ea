#include "core/training/training_lock.h"

namespace hvd::core {

bool TrainingLock::is_held_by_caller() const {
  return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

TrainingLock::Guard TrainingLock::lock_unless_busy() {
  for (;;) {
    if (Guard guard = try_lock(State::kLocal)) return guard;
    if (is_held_by_caller() || state_ == State::kCollective) return nullptr;
    blocking_.run([this] { state_.wait(State::kLocal); });
  }
}

TrainingLock::Guard TrainingLock::lock_contended(State purpose) {
  if (Guard guard = lock_unless_busy()) {
    if (purpose == State::kCollective) begin_collective();
    return guard;
  }
  if (is_held_by_caller()) {
    fail(ErrorCode::kUnsupported,
         "a signal handler or a callback cannot train while the code that it interrupted is reducing "
         "gradients. Set a flag there, and act on it in the training loop.");
  }
  fail(ErrorCode::kUnsupported,
       "two threads train at the same time on one process set. Let them take turns, in the same order on "
       "every rank.");
}

void TrainingLock::begin_collective() {
  state_ = State::kCollective;
  state_.notify_all();
}

void TrainingLock::run_or_defer(std::function<void()> action) {
  if (const Guard guard = try_lock(State::kLocal)) return action();
  {
    const std::scoped_lock lock(deferred_mutex_);
    deferred_.push_back(std::move(action));
    has_deferred_ = true;
  }
  // The holder may have let go before it could see the action.
  try_lock(State::kLocal);
}

void TrainingLock::run_deferred() noexcept {
  while (has_deferred_) {
    std::function<void()> action;
    {
      const std::scoped_lock lock(deferred_mutex_);
      action = std::move(deferred_.front());
      deferred_.pop_front();
      has_deferred_ = !deferred_.empty();
    }
    try {
      action();
    } catch (...) {  // NOLINT(bugprone-empty-catch): whoever asked for the action has long returned.
    }
  }
}

void TrainingLock::unlock() noexcept {
  for (;;) {
    holder_.store({}, std::memory_order_relaxed);
    state_ = State::kFree;
    state_.notify_all();
    if (!has_deferred_) return;
    // Taking the lock again runs the deferred actions. If another thread was quicker, it runs them.
    if (try_lock(State::kLocal).release() == nullptr) return;
  }
}

}  // namespace hvd::core
