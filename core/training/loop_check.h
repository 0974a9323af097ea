#pragma once

#include <optional>

#include "core/training/control.h"

namespace hvd::core {

/// Warns of two kinds of loop whose result is not that of one process, although the replicas stay equal:
///
/// - Gradients are edited while they are still local, so each rank clips its own.
/// - Some ranks discard a round's result and others keep it, so the ranks' passes are paired wrongly.
///
/// Each warning is given once. Not thread-safe.
class LoopCheck {
 public:
  LoopCheck(const TrainingContext& context, Gradients& gradients)
      : context_(context), gradients_(gradients) {}

  /// Takes over from an optimizer's earlier parameters.
  void inherit(const LoopCheck& old);

  /// A pass has left the gradients of these parameters local.
  void on_local_pass(Indices parameters);
  void on_round(Indices reduced);
  /// Autograd writes to the gradients, which is no edit.
  void on_autograd_write() { noted_ = Noted::kNothing; }
  void on_zero_grad();
  void on_step();

  /// These find out what the user has done to the gradients since the last pass or round.
  void before_pass();
  void before_synchronize();

  bool has_kept() const { return result() == Result::kKept; }
  bool has_discarded() const { return result() == Result::kDiscarded; }
  /// Some members have kept the last round's result, and others have discarded it.
  void on_disagreement();

 private:
  /// What `Gradients::note` has recorded.
  enum class Noted : uint8_t { kNothing, kLocal, kReduced };
  /// What has become of the last round's result. A step makes it `kNone`.
  enum class Result : uint8_t { kNone, kKept, kDiscarded };

  /// A place in the loop: whole steps, and then local passes.
  struct Position {
    int64_t steps = 0;
    int64_t passes = 0;

    bool operator==(const Position&) const = default;
  };

  Result result() const;
  void look(bool may_read);
  void warn_of_edit();

  const TrainingContext& context_;
  Gradients& gradients_;
  Noted noted_ = Noted::kNothing;
  Result result_ = Result::kNone;
  uint64_t joins_at_round_ = 0;
  bool has_warned_of_edit_ = false;
  bool has_warned_of_disagreement_ = false;

  // A write through `grad.data` leaves the version as it is, and may miss an adapter's sample. A checksum is
  // too costly for every pass, so it is taken a few times, where the next short accumulation window should
  // end.
  Position since_short_window_;
  std::optional<Position> expected_;
  bool is_short_window_ = false;
  int checksums_left_ = 3;
  std::optional<uint64_t> checksum_;
};

}  // namespace hvd::core
