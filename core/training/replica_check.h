#pragma once

#include <algorithm>
#include <thread>

#include "core/training/control.h"

namespace hvd::core {

/// Counts steps. It is due at the first step, and then after gaps that grow.
class Backoff {
 public:
  static constexpr int64_t kLongestGap = 64;

  bool is_due() const { return idle_ >= gap_; }
  void count_step() { ++idle_; }
  void start_gap() {
    // After a long time with no check, the gaps start short again.
    gap_ = idle_ > 2 * kLongestGap ? 1 : std::clamp<int64_t>(4 * gap_, 1, kLongestGap);
    idle_ = 0;
  }

 private:
  int64_t gap_ = 0;
  int64_t idle_ = 0;
};

/// Compares the weights of one optimizer between the ranks, by checksum. Not thread-safe.
///
/// That reads every weight, so it is done at steps 1, 2, 6 and 22, and then at every 64th. A write from
/// outside the optimizer, unequal hyperparameters and the end of a join() bring it forward. Where passes go
/// on with no step, it runs at the end of passes instead, and it runs once more when the job ends. Ranks need
/// not count alike: it runs when any of them finds it due.
class ReplicaComparison {
 public:
  ReplicaComparison(const TrainingContext& context, int64_t id, const std::vector<std::string>& names,
                    Gradients& gradients)
      : context_(context), id_(id), names_(names), gradients_(gradients) {}

  /// Takes over from an optimizer's earlier parameters. The next step compares the new ones.
  void inherit(const ReplicaComparison& old);

  /// Call it at each step, before the update.
  bool is_due();
  /// A number below 2^63 that all members should have alike in a step.
  int64_t hyperparameters();

  /// What the members have found together in the control round of a step.
  struct Findings {
    bool compare = false;
    bool hyperparameters_differ = false;
  };
  /// Throws or warns if the weights differ. An optimizer may move the weights apart for its closure, as
  /// sharpness-aware ones do, so a difference `in_closure` counts only if `after_closures` finds it again.
  void on_step(Findings findings, bool in_closure);
  /// All members call it when a step with a closure has returned.
  void after_closures();

  void on_pass(bool is_syncing);
  bool is_due_in_pass() const;
  /// All members call it together. It only warns, since weights may differ on purpose between two steps.
  void compare_in_pass();

  /// Has the runtime compare the weights as they are now when the ranks leave the job. It waits for no rank.
  void record_final_weights() noexcept;
  /// Whether the calling thread is the one that trains, so that no update can be under way.
  bool is_training_thread() const { return thread_ == std::this_thread::get_id(); }

 private:
  bool is_on() const;
  void compare_for_step(const std::string& when, bool is_provisional);
  /// Says for the user where the weights differ; empty if they are the same.
  std::string find_difference();
  std::string describe_versions(int64_t checksum);

  const TrainingContext& context_;
  const int64_t id_;
  const std::vector<std::string>& names_;
  Gradients& gradients_;
  int64_t steps_ = 0;
  Backoff routine_;
  /// For loops that edit their weights in every step, as clipping them does.
  Backoff after_edits_;
  bool was_edited_ = false;
  bool has_warned_ = false;
  /// Whether this is the lowest of the ranks that were compared. That one warns for all.
  bool warns_ = false;
  uint64_t joins_ = 0;
  /// The first step with unequal hyperparameters, or 0.
  int64_t hyperparameters_parted_ = 0;
  bool differed_in_closure_ = false;

  Backoff in_passes_;
  int64_t passes_since_step_ = 0;
  int64_t most_passes_in_a_step_ = 0;
  /// Whether this pass and the one before ran outside no_sync(). A local gradient may move weights on
  /// purpose.
  bool was_syncing_ = true;
  bool may_compare_in_pass_ = false;
  bool has_warned_in_pass_ = false;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace hvd::core
