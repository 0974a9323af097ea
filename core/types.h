#pragma once

#include "ops/base/error.h"
#include "ops/base/waiter.h"
#include "ops/rank_set.h"
#include "ops/reduction.h"
#include "ops/tensor.h"

/// The vocabulary that core/ shares with ops/.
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

}  // namespace hvd::core
