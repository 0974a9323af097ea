#include "core/training/loop_check.h"

namespace hvd::core {

void LoopCheck::inherit(const LoopCheck& old) {
  has_warned_of_edit_ = old.has_warned_of_edit_;
  has_warned_of_disagreement_ = old.has_warned_of_disagreement_;
  checksums_left_ = old.checksums_left_;
}

void LoopCheck::on_local_pass(Indices parameters) {
  checksum_.reset();
  if (has_warned_of_edit_) return;
  gradients_.note(parameters);
  noted_ = Noted::kLocal;
  ++since_short_window_.passes;
  if (since_short_window_ != expected_ || checksums_left_ == 0) return;
  --checksums_left_;
  checksum_ = gradients_.checksum();
}

void LoopCheck::on_round(Indices reduced) {
  noted_ = Noted::kNothing;
  result_ = Result::kNone;
  if (reduced.empty()) return;
  // Gradients are cleared all at once, so one of them stands for all.
  gradients_.note(reduced.first(1));
  noted_ = Noted::kReduced;
  result_ = Result::kKept;
  joins_at_round_ = context_.runtime.join_count();
}

void LoopCheck::on_zero_grad() {
  noted_ = Noted::kNothing;
  if (result_ == Result::kKept) result_ = Result::kDiscarded;
}

void LoopCheck::on_step() {
  noted_ = Noted::kNothing;
  result_ = Result::kNone;
  if (std::exchange(is_short_window_, false)) {
    expected_ = std::exchange(since_short_window_, {});
  } else {
    since_short_window_ = {.steps = since_short_window_.steps + 1};
  }
}

void LoopCheck::before_pass() { look(/*may_read=*/true); }

void LoopCheck::before_synchronize() {
  // Reduced gradients are clipped in every step of many loops, and reading one would wait for the GPU.
  look(/*may_read=*/noted_ == Noted::kLocal);
  if (noted_ != Noted::kLocal) return;
  is_short_window_ = true;
  if (checksum_ && *checksum_ != gradients_.checksum()) warn_of_edit();
}

void LoopCheck::look(bool may_read) {
  if (noted_ == Noted::kNothing) return;
  const Gradients::Change change = gradients_.change(may_read);
  if (change == Gradients::Change::kCleared) on_zero_grad();
  if (change == Gradients::Change::kEdited && noted_ == Noted::kLocal) warn_of_edit();
}

/// A rank that was in join() has missed rounds, so what it knows from before does not count.
LoopCheck::Result LoopCheck::result() const {
  return result_ != Result::kNone && joins_at_round_ == context_.runtime.join_count() ? result_
                                                                                      : Result::kNone;
}

void LoopCheck::warn_of_edit() {
  if (std::exchange(has_warned_of_edit_, true)) return;
  context_.warnings.push_back(
      cat("DistributedOptimizer: rank ", context_.runtime.placement().rank,
          " changed gradients that were still local, after a pass inside no_sync() or before the last of "
          "backward_passes_per_step. Clipping then acts on each rank's own gradients, which gives another "
          "result than one process. Call optimizer.synchronize() before you clip or unscale. Multiplying by "
          "the same number on every rank is harmless."));
}

void LoopCheck::on_disagreement() {
  if (std::exchange(has_warned_of_disagreement_, true)) return;
  context_.warnings.push_back(
      cat("DistributedOptimizer: the ranks ran different backward passes. Some cleared the gradients of a "
          "pass that others kept (rank ",
          context_.runtime.placement().rank, has_discarded() ? " cleared" : " did not clear",
          " them), but those gradients were already averaged, so this update differs from that of one "
          "process. Run a backward() that only some ranks need inside optimizer.no_sync(), and skip a batch "
          "on every rank or on none."));
}

}  // namespace hvd::core
