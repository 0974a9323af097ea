#pragma once

#include <string>

#include "ops/cpu/piece_stream.h"
#include "ops/tbb/plugin.h"

namespace hvd::ops::cpu {

/// Spreads large element-wise work over several cores with oneTBB. Without it, the caller does all the work.
class Workers {
 public:
  /// The smallest share for a core. Measured: below it, handing work to another core costs more than it
  /// gains.
  static constexpr size_t kGrain = size_t{128} << 10;

  explicit Workers(int threads);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  /// Empty if oneTBB can be loaded, else the reason why not.
  static const std::string& unavailable();

  /// Calls `work(share)` for shares that together cover `extent`. `work` must not throw.
  template <class Work>
  void spread(Extent extent, const Work& work) {
    const size_t parts = std::min(threads_, extent.size / kGrain);
    if (parts < 2 || !start()) return work(extent);
    const auto task = [&](size_t index) { work(extent.share(index, parts)); };
    const auto call = [](const void* context, size_t i) { (*static_cast<decltype(&task)>(context))(i); };
    plugin_->run(arena_, parts, call, &task);
  }

 private:
  bool start();

  size_t threads_;
  const HvdTbbPlugin* plugin_ = nullptr;
  void* arena_ = nullptr;
};

}  // namespace hvd::ops::cpu
