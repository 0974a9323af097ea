#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "core/options.h"
#include "core/transport/note.h"

namespace hvd::core {

/// Weights that were broadcast, and that have since been updated without a DistributedOptimizer.
struct UnwrappedWeights {
  /// Says which weights these are, and at which point of the training. Only equal keys are compared.
  std::string key;
  /// The name of one of them, for the warning.
  std::string parameter;
  uint64_t checksum = 0;
};

/// Finds out whether such weights have come to differ between the ranks. They stay equal in a program that
/// averages its gradients by other means. Thread-safe.
///
/// It may be that only some ranks train, so a collective could wait for ever. Instead each rank sends its
/// checksums to the next one as notes, which need no answer. A rank's notes arrive before its departure, so
/// the last rank to leave has heard all that was meant for it.
class UnwrappedCheck {
 public:
  /// How long a rank should wait for the previous one's checksum: too short to be taken for a stall.
  static Duration patience(const Options& options);

  UnwrappedCheck(int rank, int size, PostNote post) : rank_(rank), size_(size), post_(std::move(post)) {}

  /// Sends the checksum to the next rank, and keeps it for a comparison with the previous rank's.
  void share(const UnwrappedWeights& weights);
  /// `share`, a wait for the previous rank's checksum, and `take_warning`. After one wait in vain, it
  /// waits no more.
  std::string compare(const UnwrappedWeights& weights, Duration patience);
  /// The text for the user, if any weights have been found to differ and this has not said so yet.
  std::string take_warning();
  void hear(const Note& note);

 private:
  int previous_rank() const { return (rank_ + size_ - 1) % size_; }
  /// Compares `weights` with the other side's if they have arrived, and else keeps them. It needs the lock.
  void match(UnwrappedWeights weights, std::deque<UnwrappedWeights>& same_side,
             std::deque<UnwrappedWeights>& other_side);

  const int rank_;
  const int size_;
  const PostNote post_;
  std::mutex mutex_;
  std::condition_variable has_heard_;
  /// What has found no counterpart yet, of this rank and of the previous one.
  std::deque<UnwrappedWeights> own_;
  std::deque<UnwrappedWeights> heard_;
  bool is_patient_ = true;
  std::optional<std::string> differing_parameter_;
  bool has_warned_ = false;
};

}  // namespace hvd::core
