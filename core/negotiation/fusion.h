#pragma once

#include <span>
#include <vector>

#include "core/negotiation/request.h"

namespace hvd::core {

/// Decisions that run as one operation.
using FusedDecisions = std::vector<const Decision*>;

/// Splits a batch into groups, in the order in which they run. All-reduces with the same op and factors, and
/// broadcasts from the same root, share a group of up to `threshold` bytes. A send and its receive are a
/// group.
std::vector<FusedDecisions> plan_fusion(std::span<const Decision> batch, size_t threshold);

}  // namespace hvd::core
