#pragma once

#include <algorithm>

#include "core/types.h"

namespace hvd::core {

/// Estimates what to add to another rank's time to get ours. Synchronised clocks usually agree better than a
/// round trip could measure, so the estimate is zero unless a message would then have arrived before it was
/// sent.
class ClockOffset {
 public:
  /// What we sent at `ours` arrived at `theirs`.
  void note_delivery(Duration ours, Duration theirs) {
    lowest_ = std::max(lowest_, ours - theirs);
    highest_ = std::max(highest_, lowest_);  // Clocks drift, so the newer bound wins.
  }

  /// What they sent at `theirs` arrived at `ours`.
  void note_receipt(Duration theirs, Duration ours) {
    highest_ = std::min(highest_, ours - theirs);
    lowest_ = std::min(lowest_, highest_);
  }

  Duration get() const { return std::clamp(Duration{}, lowest_, highest_); }

 private:
  Duration lowest_ = Duration::min();
  Duration highest_ = Duration::max();
};

}  // namespace hvd::core
