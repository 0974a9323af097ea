#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace hvd::core {

/// Counts the backward passes of a step, and decides which of them reduce.
class PassTracker {
 public:
  enum class State : uint8_t {
    kIdle,           ///< No gradient has been reported since the last pass ended.
    kAccumulating,   ///< The gradients stay local.
    kReducing,       ///< Buckets are sent as they fill, and the rest when the pass ends.
    kReducingAtEnd,  ///< Nothing is sent before the pass ends, because the one before it was abandoned.
  };

  explicit PassTracker(int passes_per_step) : passes_per_step_(passes_per_step) {}

  /// Takes over the count and the settings of the optimizer's earlier reducer.
  void inherit(const PassTracker& old) {
    passes_per_step_ = old.passes_per_step_;
    count_ = old.count_;
    is_syncing_ = old.is_syncing_;
  }

  State state() const { return state_; }
  bool is_running() const { return state_ != State::kIdle; }

  bool is_syncing() const { return is_syncing_; }
  /// While it is false, passes only accumulate.
  void set_syncing(bool is_syncing) { is_syncing_ = is_syncing; }
  void set_passes_per_step(int passes) { passes_per_step_ = passes; }
  void restart_count() { count_ = 0; }

  void begin(bool may_reduce) {
    if (!may_reduce || !is_syncing_ || count_ + 1 < passes_per_step_) {
      state_ = State::kAccumulating;
    } else {
      state_ = was_abandoned_ ? State::kReducingAtEnd : State::kReducing;
    }
  }

  /// Returns whether a round is due.
  bool end() {
    // Every pass from the Nth on reduces, so passes that an epoch leaves over do not shift the next steps.
    count_ = std::min(count_ + 1, passes_per_step_);
    return std::exchange(state_, State::kIdle) != State::kAccumulating;
  }

  void abandon() {
    state_ = State::kIdle;
    was_abandoned_ = true;
  }

  void on_round_begin() { state_ = State::kIdle; }
  /// Whether a pass was abandoned since the last call.
  bool take_abandoned() { return std::exchange(was_abandoned_, false); }

 private:
  State state_ = State::kIdle;
  int passes_per_step_;
  int count_ = 0;
  bool is_syncing_ = true;
  bool was_abandoned_ = false;
};

}  // namespace hvd::core
