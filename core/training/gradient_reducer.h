#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/training/gradient_streams.h"
#include "core/training/gradients.h"
#include "core/training/poll.h"
#include "core/training/replica_check.h"

namespace hvd::core {

struct ReducerOptions {
  ReduceOp op = ReduceOp::kAverage;
  /// Gradients are divided by this before the sum and multiplied by it after.
  double predivide = 1.0;
  int passes_per_step = 1;
  /// For CUDA gradients, which the adapter then lends as they are.
  Compression compression = Compression::kNone;
};

/// Reduces the gradients of one optimizer, in place and in buckets. Not thread-safe.
///
/// During a pass, a bucket leaves as soon as its gradients are ready. A round completes the work: the ranks
/// tally which gradients any of them has, and send what has not left yet. A ReducerGroup calls the rounds.
class GradientReducer {
 public:
  /// `id` is the same on all ranks and unique in the job. `sizes` are the parameters' bytes.
  GradientReducer(Poll poll, int64_t id, std::span<const size_t> sizes, ReducerOptions options,
                  std::unique_ptr<Gradients> gradients);
  GradientReducer(const GradientReducer&) = delete;
  GradientReducer& operator=(const GradientReducer&) = delete;
  ~GradientReducer();  // NOLINT(bugprone-exception-escape)

  int64_t id() const { return id_; }
  /// Carries on from a reducer with other parameters; `previous[i]` is parameter i's old position, or -1.
  void inherit(const GradientReducer& old, std::span<const int64_t> previous);

  /// While false, passes only accumulate.
  void set_syncing(bool syncing) { syncing_ = syncing; }
  void set_passes_per_step(int passes) { options_.passes_per_step = passes; }
  /// Starts the count of passes again.
  void restart() { passes_ = 0; }
  /// The user has cleared the gradients.
  void on_zero_grad();

  /// Whether `before_accumulation` has anything to do.
  bool needs_preparation(size_t parameter) const;
  /// Autograd is about to add to a guarded parameter's gradient.
  void before_accumulation(size_t parameter);
  /// Autograd has added to a gradient; on a GPU, in the current stream.
  void on_ready(size_t parameter);
  /// Backward raised. Returns, without waiting for any rank, once no gradient is in use.
  void abandon_pass();

  // The rest is for ReducerGroup.

  /// Ends this reducer's part in a pass. Returns whether a round is due.
  bool end_pass();
  /// Whether a gradient must still be reduced before a step. Finds those that were assigned by hand too.
  bool has_unreduced();
  void run_round();
  void on_step();
  ReplicaComparison& replicas() { return replicas_; }
  /// Another rank has dropped this optimizer, so passes no longer reduce.
  void retire();
  bool is_retired() const { return retired_; }

  /// While another rank serves from step(), it misses what the user does to the gradients here.
  void watch_for_edits();
  bool was_edited();
  void stop_watching();

 private:
  struct Parameter {
    size_t bucket = 0;
    /// The factor that makes a reduced gradient fit to be reduced again with what is added to it.
    double carry = 1.0;
    bool unreduced = false;
    bool reduced_this_step = false;
    /// Leaves during the pass, since the last round saw it dense and ready only once.
    bool early = false;
    bool aside = false;
    uint8_t arrivals = 0;
  };

  /// An all-reduce under way. A stale one belongs to an abandoned pass and has lost its loan.
  struct Flight {
    Handle operation;
    std::unique_ptr<Loan> loan;
  };

  struct Bucket {
    std::vector<size_t> parameters;
    std::vector<size_t> early;
    size_t missing = 0;
    std::optional<Flight> flight;
  };

  class Tally;

  void begin_pass();
  bool is_in_flight(const Parameter& parameter) const;
  void apply_carry(size_t parameter);
  void set_aside(size_t parameter);
  Flight send(Indices parameters, const std::string& what, Schedule schedule, bool blank = false);
  void land(Flight& flight);
  void give_up(const Flight& flight);
  Tally vote();
  void match_early_buckets(const Tally& tally);
  void send_late(const Tally& tally, bool second_parts);
  void plan_next_pass(const Tally& tally);

  Poll poll_;
  int64_t id_;
  std::string prefix_;
  ReducerOptions options_;
  std::unique_ptr<Gradients> gradients_;
  GradientStreams streams_;
  ReplicaComparison replicas_;
  std::vector<Parameter> parameters_;
  std::vector<size_t> all_;
  std::vector<Bucket> buckets_;
  std::vector<Flight> late_;

  bool syncing_ = true;
  bool retired_ = false;
  bool in_pass_ = false;
  bool pass_reduces_ = false;
  bool abandoned_ = false;  // Since the last round.
  int passes_ = 0;
  uint64_t joins_at_abandon_ = 0;
  uint64_t joins_at_plan_ = 0;
  std::optional<uint64_t> watched_checksum_;
  bool edited_ = false;
};

}  // namespace hvd::core
