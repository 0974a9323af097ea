#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/training/arrival_order.h"
#include "core/training/bucket_sender.h"
#include "core/training/gradient_states.h"
#include "core/training/loop_check.h"
#include "core/training/pass_tracker.h"
#include "core/training/replica_check.h"

namespace hvd::core {

/// Decides when each bucket of one optimizer's gradients is sent. Its process set's lock must be held.
///
/// During a pass, a bucket is sent as soon as its gradients are ready. A *round* completes the work: the
/// ranks tally which gradients any of them has, and send what has not been sent. RoundScheduler starts it.
class GradientReducer {
 public:
  /// `id` is the same on all ranks and unique in the job. `names` and `sizes`, in bytes, are the parameters'.
  GradientReducer(const TrainingContext& context, int64_t id, std::vector<std::string> names,
                  std::span<const size_t> sizes, const ReducerOptions& options,
                  std::unique_ptr<Gradients> gradients);
  GradientReducer(const GradientReducer&) = delete;
  GradientReducer& operator=(const GradientReducer&) = delete;
  ~GradientReducer();  // NOLINT(bugprone-exception-escape)

  int64_t id() const { return id_; }
  PassTracker& passes() { return passes_; }
  EditDetector& edits() { return edits_; }
  LoopCheck& loop_check() { return loop_check_; }
  ReplicaComparison& replicas() { return replicas_; }
  void use_residuals(Residuals::List residuals) { sender_.use_residuals(std::move(residuals)); }

  /// Takes over from a reducer with other parameters; `previous[i]` is parameter i's old position, or -1.
  void inherit(const GradientReducer& old, std::span<const int64_t> previous);
  /// From now on it reduces the gradients of these parameters and no others.
  void set_owned(Indices parameters);

  /// Backward is about to run. An adapter that cannot tell need not call it.
  void before_pass();
  /// Whether `before_accumulation` has anything to do.
  bool needs_preparation(size_t parameter) const;
  /// Autograd is about to add to a guarded parameter's gradient.
  void before_accumulation(size_t parameter);
  /// Autograd has added to a gradient; on a GPU, in the current stream.
  void on_ready(size_t parameter);
  /// Backward has ended. Returns whether a round is due.
  bool end_pass();
  /// Backward raised. Returns once no gradient is in use.
  void abandon_pass();
  void on_zero_grad();
  void on_step();

  /// Whether a round must run before a step.
  bool needs_round();
  /// All members call it together.
  void run_round();

  // These four run a round with no exchange of tallies. RoundScheduler says how.

  Tally own_tally();
  /// Whether this tally leaves a dense gradient to be sent after the pass.
  bool has_late(const Tally& tally) const;
  /// Sends the first of those under the control round's name. If all members do so with the same `condition`,
  /// it runs the round and returns how many were not in join(). Otherwise no gradient has been touched.
  std::optional<int> try_round(Tally tally, Term condition);
  /// All members call it together, with the same tally.
  void run_round(const Tally& tally) { complete_round(tally, find_late(tally)); }

  void watch_for_edits();

  /// Another rank has dropped this optimizer, so passes only accumulate from now on.
  void retire();
  bool is_retired() const { return is_retired_; }

 private:
  enum class Reports : uint8_t { kNone, kOnce, kRepeated };

  struct Parameter {
    size_t bucket = 0;
    /// Whether it is sent during the pass. It is if the last round found it dense and reported only once.
    bool is_early = false;
    Reports reports = Reports::kNone;
  };

  struct Bucket {
    std::vector<size_t> parameters;
    /// The last one is full only when the pass ends, so sending it early would not repay the extra hooks.
    bool is_last = false;
    /// Those that are sent during the pass, and how many of them this pass has yet to report.
    std::vector<size_t> early;
    size_t missing = 0;
    BucketAllreduce allreduce;
  };

  void make_buckets(const ArrivalOrder::Agreed& order);
  void make_first_buckets();
  void follow_join();
  void begin_pass();
  bool is_in_flight(size_t parameter) const;
  BucketAllreduce send(Indices parameters, const std::string& what, BucketSender::Mode mode);
  void prepare_to_send(Indices parameters);
  void complete_round(const Tally& tally, const std::vector<bool>& is_late);
  void finish_early_buckets(const Tally& tally);
  std::vector<bool> find_late(const Tally& tally) const;
  void reduce_late(const std::vector<bool>& is_chosen);
  void reduce_second_parts(const Tally& tally);
  void reduce_sparse(size_t parameter, int sparse_dims);
  void wait_for_late();
  void abandon_late();
  void plan_next_pass(const Tally& tally);

  const TrainingContext& context_;
  const int64_t id_;
  const std::string prefix_;
  const std::vector<std::string> names_;
  const std::vector<size_t> sizes_;
  const ReducerOptions options_;
  const std::unique_ptr<Gradients> gradients_;

  PassTracker passes_;
  GradientStates states_;
  EditDetector edits_;
  LoopCheck loop_check_;
  GradientStreams streams_;
  BucketSender sender_;
  ReplicaComparison replicas_;
  ArrivalOrder arrivals_;

  std::vector<Parameter> parameters_;
  std::vector<size_t> owned_;
  std::vector<Bucket> buckets_;
  /// What the round under way has sent after the pass.
  std::vector<BucketAllreduce> late_;
  bool is_retired_ = false;
  /// Runtime::join_count, as `follow_join` last saw it.
  uint64_t joins_ = 0;
};

}  // namespace hvd::core
