#pragma once

#include <map>
#include <mutex>
#include <span>

#include "core/engine/operation.h"

namespace hvd::core {

/// Where this rank's time went, for `hvdrun --report`. Thread-safe.
class Usage {
 public:
  /// A caller was blocked from `since` until now, when the operation is done.
  void add_wait(const Operation& operation, Clock::time_point since);
  /// These ran from `began` until now. Null ones are skipped.
  void add_transfer(std::span<const Handle> operations, Clock::time_point began);
  void restart();

  /// The numbers for hvdrun, between spaces: the nanoseconds elapsed, blocked and in transfers; the bytes
  /// sent; and then, for the few ranks that were awaited most, the rank and the nanoseconds of waiting for
  /// it.
  std::string summary();

 private:
  struct Totals {
    Clock::time_point start = Clock::now();
    Duration blocked{};
    Duration in_transfer{};
    size_t bytes = 0;
    std::map<int, Duration> awaited;
  };

  std::mutex mutex_;
  Totals totals_;
};

}  // namespace hvd::core
