#pragma once

#include "ops/shm/local_peers.h"
#include "ops/tensor.h"

namespace hvd::ops::shm {

/// A barrier for all ranks of a host at which they show each other a buffer, and which any rank can cancel.
/// Either all ranks pass it or none does. Nobody sleeps in it, so it rings no doorbell.
///
/// A rank arrives by stamping its buffer with the attempt's number, so one cache line carries both the news
/// and a small offer. The ranks write to a common word only if one of them wants to cancel.
class Exchanger {
 public:
  /// The host has at most `kMostExchanging` ranks.
  explicit Exchanger(LocalPeers& host)
      : host_(host), shared_(host.segment().shared_state().exchange), size_(host.ranks().size()) {}

  /// This rank's buffer for the next `exchange`.
  Bytes offer() const { return shared_.offers[side_][host_.self()].data; }
  /// What a rank offered in the last `exchange` that all passed. It is valid until the next call of that.
  std::byte* offer_of(size_t position) const { return shared_.offers[1 - side_][position].data.data(); }

  /// Returns whether all ranks have come. This one cancels after a brief wait, or once `gives_up` is true.
  template <class GivesUp>
  bool exchange(const GivesUp& gives_up) {
    // Attempts may have been cancelled without this rank.
    attempt_ = std::max(attempt_ + 1, (shared_.verdict.load() + 1) / kStates);
    shared_.offers[side_][host_.self()].attempt.store(attempt_);
    if (!have_all_come()) {
      host_.waiter().spin_briefly([&] { return have_all_come() || is_contested() || gives_up(); });
    }
    // In this order: whoever contests it later will find that all have come, and let it pass.
    const bool has_passed = (have_all_come() && !is_contested()) || settle();
    if (has_passed) side_ = 1 - side_;
    return has_passed;
  }

 private:
  enum State : uint64_t { kContested = 1, kPassed, kCancelled, kStates };

  uint64_t verdict(State state) const { return attempt_ * kStates + state; }
  bool is_contested() const { return shared_.verdict.load() >= verdict(kContested); }

  bool have_all_come() const {
    const auto has_come = [&](const Offer& offer) { return offer.attempt.load() == attempt_; };
    return std::all_of(shared_.offers[side_].begin(), shared_.offers[side_].begin() + size_, has_come);
  }

  /// Contests the attempt, and returns whether it passes after all. The first rank to say so decides.
  bool settle() {
    uint64_t seen = shared_.verdict.load();
    while (seen < verdict(kContested) && !shared_.verdict.compare_exchange_weak(seen, verdict(kContested)))
      continue;
    const uint64_t proposal = verdict(have_all_come() ? kPassed : kCancelled);
    seen = verdict(kContested);
    if (shared_.verdict.compare_exchange_strong(seen, proposal)) seen = proposal;
    // A later attempt may have replaced the verdict. Only after a cancellation does that reuse these buffers.
    return seen > verdict(kCancelled) ? have_all_come() : seen == verdict(kPassed);
  }

  LocalPeers& host_;
  Exchange& shared_;
  size_t size_;
  uint64_t attempt_ = 0;
  /// Two sets of buffers are enough: a rank that comes to an exchange has finished reading the one before.
  size_t side_ = 0;
};

}  // namespace hvd::ops::shm
