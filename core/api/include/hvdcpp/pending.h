#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "hvdcpp/detail/operation.h"

namespace hvd {

/// A collective under way, which gives a `Result`. Keep its tensors alive and untouched until `wait` returns.
///
/// If it is destroyed or assigned to first, it waits there and drops the outcome. But if `wait_for` has
/// timed out and the call is still pending, this rank leaves the job instead.
template <class Result = void>
class [[nodiscard]] Pending {
 public:
  Pending(detail::Operation operation, std::function<Result(detail::Operation&)> finish)
      : state_(std::make_unique<State>(std::move(finish), std::move(operation))) {}

  /// Whether `wait` would return at once. Never blocks.
  bool poll() const { return !state_ || state_->operation.poll(); }

  /// Gives the result or throws the collective's error, once. With CUDA tensors it makes the current stream
  /// wait, and not the host.
  Result wait() {
    check_is_unused();
    const std::unique_ptr<State> state = std::move(state_);
    return state->finish(state->operation.wait());
  }

  /// Like `wait`, but throws a TimeoutError once `limit` has passed. The call then goes on, and the handle
  /// can be waited for again.
  Result wait_for(Seconds limit) {
    check_is_unused();
    state_->operation.wait_for(limit);
    return wait();
  }

  /// Calls `callback` when the call has succeeded or failed, and before `wait` returns: at once if that is so
  /// already, else on any thread. It must not block or call the runtime. What it throws is dropped.
  void on_completion(std::function<void()> callback) {
    check_is_unused();
    if (!callback) throw InvalidArgumentError("on_completion: the callback is empty. Pass a function.");
    state_->operation.on_completion(std::move(callback));
  }

 private:
  void check_is_unused() const {
    if (!state_) throw InvalidArgumentError("wait() was already called on this handle. Keep its result.");
  }

  struct State {
    State(std::function<Result(detail::Operation&)> make_result, detail::Operation submitted)
        : finish(std::move(make_result)), operation(std::move(submitted)) {}

    // It may own the tensors, so it must outlive the operation.
    std::function<Result(detail::Operation&)> finish;
    detail::Operation operation;
  };

  std::unique_ptr<State> state_;
};

}  // namespace hvd
