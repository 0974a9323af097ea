#pragma once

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

}  // namespace hvd::core
