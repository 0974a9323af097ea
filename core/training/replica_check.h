#pragma once

#include <algorithm>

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
/// outside the optimizer and the end of a join() bring it forward. Ranks need not count alike: it runs when
/// any of them finds it due.
class ReplicaComparison {
 public:
  ReplicaComparison(const TrainingContext& context, const std::vector<std::string>& names,
                    Gradients& gradients)
      : context_(context), names_(names), gradients_(gradients) {}

  /// Takes over from an optimizer's earlier parameters. The next step compares the new ones.
  void inherit(const ReplicaComparison& old);

  /// Call it at each step, before the update.
  bool is_due();
  /// Ends the step. With `compare`, which all members pass alike, it throws or warns if the weights differ.
  void on_step(bool compare);

 private:
  /// The text for the user, or an empty one if the weights are the same.
  std::string find_difference();
  std::string describe_versions(int64_t checksum);

  const TrainingContext& context_;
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
};

}  // namespace hvd::core
