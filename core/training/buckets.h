#pragma once

#include <span>
#include <vector>

namespace hvd::core {

/// Cuts a list of parameters, in the order in which their gradients arrive, into buckets. `sizes` has the
/// bytes of every parameter. No bucket exceeds `limit` or 25 MiB, unless it holds a single parameter.
///
/// The first bucket is small, so that the transfer starts early. So is the last, because no computing is left
/// to hide it. Those in between grow to a sixteenth of the model, since each costs a negotiation.
std::vector<std::vector<size_t>> plan_buckets(std::span<const size_t> order, std::span<const size_t> sizes,
                                              size_t limit);

}  // namespace hvd::core
