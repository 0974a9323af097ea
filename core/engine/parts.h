#pragma once

#include "core/engine/collective.h"

namespace hvd::core {

/// For a flat collective that does not keep the shape. Cuts its tensors into the operation's `sent` and
/// `received` parts, and returns what the other ranks must agree with. Throws if the tensors do not fit.
std::vector<TensorSpec> plan_parts(const Collective& collective, const ProcessSet& set, int rank,
                                   Operation& operation);

}  // namespace hvd::core
