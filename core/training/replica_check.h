#pragma once

#include <algorithm>

#include "core/training/gradients.h"
#include "core/training/poll.h"

namespace hvd::core {

/// Counts steps, and is due at the first and then after gaps that grow.
class Backoff {
 public:
  static constexpr int64_t kLongestGap = 64;

  bool is_due() const { return idle_ >= gap_; }
  void count_step() { ++idle_; }
  void start_gap() {
    // After a long rest, whatever comes next is news again.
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
  ReplicaComparison(const Poll& poll, Gradients& gradients) : poll_(poll), gradients_(gradients) {}

  /// Carries on from an optimizer's earlier parameters. The next step compares the new ones.
  void inherit(const ReplicaComparison& old);

  /// Call it at each step, before the update.
  bool is_due();
  /// Ends the step. With `compare`, which all members pass alike, it throws or warns if the weights differ.
  void on_step(bool compare);

 private:
  /// Empty if there is none.
  std::string find_difference();
  std::string describe_camps(int64_t checksum);

  const Poll& poll_;
  Gradients& gradients_;
  int64_t steps_ = 0;
  Backoff routine_;
  /// For loops that edit their weights in every step, as clipping them does.
  Backoff after_edits_;
  bool was_edited_ = false;
  bool has_warned_ = false;
  bool speaks_ = false;  // This is the lowest rank of those compared, which warns for all.
  uint64_t joins_ = 0;
};

}  // namespace hvd::core
