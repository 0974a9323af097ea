#pragma once

#include <cmath>

#include "ops/base/error.h"
#include "ops/base/waiter.h"
#include "ops/rank_set.h"
#include "ops/reduction.h"
#include "ops/tensor.h"

/// The names from ops/ that all of core/ uses.
namespace hvd::core {

using ops::Check;
using ops::Clock;
using ops::Compression;
using ops::Device;
using ops::DType;
using ops::Duration;
using ops::Error;
using ops::ErrorCode;
using ops::fail;
using ops::RankSet;
using ops::Shape;
using ops::Tensor;

/// How often a waiting rank looks for dead peers, stalls and interrupts.
inline constexpr Duration kCheckInterval = ops::Waiter::kCheckInterval;

/// "2.5 s", rounded to a multiple of 1 / `steps` seconds.
inline std::string in_seconds(Duration time, double steps = 1000) {
  return cat(std::round(std::chrono::duration<double>(time).count() * steps) / steps, " s");
}

}  // namespace hvd::core
