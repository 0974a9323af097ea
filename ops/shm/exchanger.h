#pragma once

#include "ops/shm/local_peers.h"
#include "ops/tensor.h"

namespace hvd::ops::shm {

/// A barrier for all ranks of a host at which they show each other a buffer, and from which a rank can
/// withdraw. Either all ranks pass it or none does. Nobody sleeps in it, so it rings no doorbell.
class Exchanger {
 public:
  explicit Exchanger(LocalPeers& host)
      : host_(host), shared_(host.segment().shared_state().exchange), size_(host.ranks().size()) {}

  bool has_room() const { return size_ <= kMostExchanging; }

  /// This rank's buffer for the next `exchange`.
  Bytes offer() const { return {buffer(host_.self(), passed_), kOfferSize}; }
  /// What a rank offered in the last `exchange` that all passed. It is valid until the next call of that.
  const std::byte* offer_of(size_t position) const { return buffer(position, passed_ - 1); }

  /// Returns whether all ranks have come. This one withdraws after a brief wait, or once `gives_up` is true.
  template <class GivesUp>
  bool exchange(const GivesUp& gives_up) {
    const uint64_t all = (passed_ + 1) * size_;
    // Fetching the others' offers now lets that cache miss overlap with the one on the counter.
    for (size_t position = 0; position < size_; ++position) __builtin_prefetch(buffer(position, passed_));
    uint64_t arrivals = shared_.arrivals.fetch_add(1) + 1;
    const auto is_over = [&] { return (arrivals = shared_.arrivals.load()) >= all || gives_up(); };
    if (arrivals < all) host_.waiter().spin_briefly(is_over);
    while (arrivals < all) {
      if (shared_.arrivals.compare_exchange_weak(arrivals, arrivals - 1)) return false;
    }
    ++passed_;
    return true;
  }

 private:
  /// Two sets of buffers are enough: a rank that comes to an exchange has finished reading the one before.
  std::byte* buffer(size_t position, uint64_t round) const {
    return shared_.buffers[round % 2].data() + position * kOfferSize;
  }

  LocalPeers& host_;
  Exchange& shared_;
  size_t size_;
  uint64_t passed_ = 0;
};

}  // namespace hvd::ops::shm
