#pragma once

#include <string>
#include <vector>

#include "core/training/control.h"
#include "core/training/gradient_streams.h"
#include "core/training/residuals.h"

namespace hvd::core {

struct ReducerOptions {
  ReduceOp op = ReduceOp::kAverage;
  /// Gradients are divided by this before the sum and multiplied by it after.
  double predivide = 1.0;
  int passes_per_step = 1;
  /// 16 bits for CUDA gradients, or int8 for CPU gradients. The adapter lends those as they are.
  Compression compression = Compression::kNone;
  /// Whether sparse gradients travel like dense ones.
  bool sparse_as_dense = false;
};

/// The all-reduce of one bucket of gradients.
struct BucketAllreduce {
  enum class State : uint8_t {
    kIdle,       ///< Nothing has been submitted.
    kInFlight,   ///< It will write its result into the gradients.
    kAbandoned,  ///< Its pass raised. It touches no gradient, but the other ranks must still match it.
  };

  State state() const { return !operation ? State::kIdle : loan ? State::kInFlight : State::kAbandoned; }
  bool has_failed() const { return operation && operation->is_done() && operation->error; }

  Handle operation;
  std::unique_ptr<Loan> loan;
};

/// Borrows gradients from the adapter and all-reduces them in place.
class BucketSender {
 public:
  /// `names` are those of the parameters. All references must outlive the sender.
  BucketSender(const TrainingContext& context, const ReducerOptions& options,
               const std::vector<std::string>& names, Gradients& gradients, GradientStreams& streams)
      : context_(context), options_(options), names_(names), gradients_(gradients), streams_(streams) {}

  enum class Mode : uint8_t {
    kDuringPass,   ///< The transfer overlaps with backward, if there is a core to spare.
    kAfterPass,    ///< The caller will wait for it next.
    kPlaceholder,  ///< It only matches another rank's abandoned all-reduce, and is abandoned itself.
  };

  /// The current stream must already wait for all streams that wrote these gradients.
  /// `terms` are as in Collective.
  BucketAllreduce start(Indices parameters, std::string name, Mode mode, std::vector<Term> terms = {});
  /// Returns once the gradients hold the result. The all-reduce is idle afterwards, unless this throws.
  void wait(BucketAllreduce& allreduce);
  /// Returns once the gradients are no longer in use, without waiting for a rank that has not sent its own.
  void abandon(BucketAllreduce& allreduce);

  /// Under int8 compression, one for each parameter.
  void use_residuals(Residuals::List residuals) { residuals_ = std::move(residuals); }
  /// No all-reduce is in flight. If one of the round's has overflowed, its step will be skipped, and perhaps
  /// the loss scale changed, so all residuals are dropped.
  void end_round();

 private:
  const TrainingContext& context_;
  const ReducerOptions& options_;
  const std::vector<std::string>& names_;
  Gradients& gradients_;
  GradientStreams& streams_;
  Residuals::List residuals_;
};

}  // namespace hvd::core
