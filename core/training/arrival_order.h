#pragma once

#include <thread>
#include <vector>

#include "core/training/control.h"

namespace hvd::core {

/// Records the order in which a pass reports gradients, and decides when the buckets should follow it.
/// It never looks at a clock, because what shares a bucket can affect the last bits of a sum.
class ArrivalOrder {
 public:
  explicit ArrivalOrder(size_t parameters) : parameters_(parameters) {}

  void record(size_t parameter) {
    const std::thread::id thread = std::this_thread::get_id();
    if (running_.empty()) thread_ = thread;
    has_several_threads_ = has_several_threads_ || thread != thread_;
    running_.push_back(parameter);
  }
  void end_pass();
  void abandon_pass();
  void on_round();
  /// The buckets are no longer those of the last `agree`.
  void forget_plan() { planned_.clear(); }

  /// Whether this rank wants new buckets: after its first pass, and when the passes before two rounds in a
  /// row had the same new order. An order that keeps changing is not followed.
  bool has_changed() const {
    return !latest_.empty() && latest_ != planned_ && (planned_.empty() || latest_ == previous_);
  }

  struct Agreed {
    /// Those with a dense gradient. Each has its latest place on any member, since a bucket needs them all.
    std::vector<size_t> reported;
    /// The other parameters, from the last to the first.
    std::vector<size_t> unreported;
  };
  /// All members call it together.
  Agreed agree(const TrainingContext& context, std::string name, const Tally& tally);

 private:
  size_t parameters_;
  std::vector<size_t> running_;
  std::thread::id thread_;
  bool has_several_threads_ = false;
  /// This rank's orders: in the last pass since the last round, before that round, and at the last `agree`.
  std::vector<size_t> latest_;
  std::vector<size_t> previous_;
  std::vector<size_t> planned_;
};

}  // namespace hvd::core
