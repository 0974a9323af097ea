#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "core/training/gradients.h"

namespace hvd::core {

/// Guards the reducers of one process set. Its holder calls into the adapter, which may take the GIL, and
/// which may run finalizers and signal handlers that call back. These rules keep that free of deadlock:
///
/// - A thread waits for the lock only inside `Blocking::run`, so it never holds the GIL meanwhile.
/// - A thread never waits for itself, or for a holder that is waiting for other ranks.
/// - What a finalizer needs is done by `run_or_defer`, which never waits for the lock.
class TrainingLock {
 public:
  enum class State : int {
    kFree,
    kLocal,       ///< The holder works on this rank alone.
    kCollective,  ///< The holder may wait for other ranks.
  };

  struct Unlock {
    void operator()(TrainingLock* lock) const noexcept { lock->unlock(); }
  };
  /// Holds the lock, unless it is null.
  using Guard = std::unique_ptr<TrainingLock, Unlock>;

  explicit TrainingLock(const Blocking& blocking) : blocking_(blocking) {}

  /// Throws where the rules forbid waiting.
  [[nodiscard]] Guard lock(State purpose = State::kLocal) {
    Guard guard = try_lock(purpose);
    return guard ? std::move(guard) : lock_contended(purpose);
  }
  /// Returns null where the rules forbid waiting.
  [[nodiscard]] Guard lock_unless_busy();
  /// The holder is about to wait for other ranks.
  void begin_collective();

  /// Runs `action` under the lock: at once if that is free, and otherwise when its holder lets go.
  void run_or_defer(std::function<void()> action);

 private:
  Guard try_lock(State purpose) {
    State expected = State::kFree;
    if (!state_.compare_exchange_strong(expected, purpose)) return nullptr;
    holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    // Deferred actions come before whatever their thread does next.
    if (has_deferred_) run_deferred();
    return Guard(this);
  }
  Guard lock_contended(State purpose);
  bool is_held_by_caller() const;
  void run_deferred() noexcept;
  void unlock() noexcept;

  const Blocking& blocking_;
  std::atomic<State> state_ = State::kFree;
  std::atomic<std::thread::id> holder_;
  std::atomic<bool> has_deferred_ = false;
  std::mutex deferred_mutex_;
  std::deque<std::function<void()>> deferred_;
};

}  // namespace hvd::core
