#pragma once

#include <optional>
#include <vector>

#include "core/training/gradients.h"

namespace hvd::core {

/// Knows which of an optimizer's gradients are still local, so that each is reduced exactly once.
class GradientStates {
 public:
  enum class State : uint8_t {
    kUnknown,  ///< Autograd has not reported it in this step, but the user may have assigned one.
    kLocal,    ///< It holds values that only this rank has.
    kReduced,  ///< It was reduced in this step.
  };

  GradientStates(Gradients& gradients, size_t count, ReduceOp op)
      : gradients_(gradients), op_(op), entries_(count) {}

  /// Takes over from another list of parameters; `previous[i]` is parameter i's position there, or -1.
  void inherit(const GradientStates& old, std::span<const int64_t> previous);
  /// The other parameters are reduced by another optimizer, and count as having no gradient here.
  void set_owned(Indices parameters);
  std::vector<int> forms(Indices parameters);

  bool is_local(size_t parameter) const { return entries_[parameter].state == State::kLocal; }
  void mark_local(size_t parameter) { entries_[parameter].state = State::kLocal; }
  /// Looks for gradients that were assigned by hand too. Returns whether any gradient is local.
  bool find_local();

  /// A round has reduced these gradients and found no others. `active_ranks` of `size` were not in join().
  void on_round(Indices reduced, int active_ranks, int size);
  void on_step();
  void on_zero_grad();
  /// Finds the reduced gradients that were set to none behind the optimizer's back. Otherwise each would be
  /// prepared for its next accumulation, one by one.
  void find_cleared();

  bool needs_rescaling(size_t parameter) const { return entries_[parameter].rescale_factor != 1.0; }
  /// Turns a reduced gradient into this rank's share of it, so that it can be reduced again.
  void rescale(size_t parameter);

  bool is_set_aside(size_t parameter) const { return entries_[parameter].is_set_aside; }
  /// These two do nothing if the gradient is there already.
  void set_aside(size_t parameter);
  void put_back(size_t parameter);

 private:
  struct Entry {
    State state = State::kLocal;
    bool is_owned = false;
    bool is_set_aside = false;
    double rescale_factor = 1.0;
  };

  void forget_reduced();
  bool any_needs_rescaling() const;

  Gradients& gradients_;
  const ReduceOp op_;
  std::vector<Entry> entries_;
};

/// Notices when the user changes reduced gradients, as clipping does. A rank that has run fewer passes is
/// already waiting in step() by then, and would not make the same change.
class EditDetector {
 public:
  explicit EditDetector(Gradients& gradients) : gradients_(gradients) {}

  void start() { checksum_ = gradients_.checksum(); }
  bool is_watching() const { return checksum_.has_value(); }
  bool was_edited() { return was_edited_ || (checksum_ && *checksum_ != gradients_.checksum()); }
  /// Autograd is about to write, which is no edit. What was found so far is kept.
  void pause() {
    was_edited_ = was_edited();
    checksum_.reset();
  }
  void reset() {
    checksum_.reset();
    was_edited_ = false;
  }

 private:
  Gradients& gradients_;
  std::optional<uint64_t> checksum_;
  bool was_edited_ = false;
};

}  // namespace hvd::core
