#pragma once

#include <memory>

#include "ops/backend.h"

namespace hvd::ops::cpu {

/// Wraps a CPU backend of `members` ranks, in which this one is at position `self`. Its all-reduce combines
/// each piece on its own by Adasum:
///
///     a ⊕ b = (1 − a·b / 2‖a‖²) a + (1 − a·b / 2‖b‖²) b
///
/// Members that pass the same `team` are averaged first. The teams then combine as a tree, in the order of
/// their numbers: (0, 1), (2, 3) and so on, then those results in pairs. Zeros leave a result unchanged.
std::unique_ptr<Backend> make_adasum_backend(Backend& inner, int members, int self, int team);

}  // namespace hvd::ops::cpu
