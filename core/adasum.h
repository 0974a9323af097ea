#pragma once

#include <memory>

#include "core/executor.h"

namespace hvd::core {

/// The group's CPU backend, but with an all-reduce that combines each piece on its own by Adasum:
///
///     a ⊕ b = (1 − a·b / 2‖a‖²) a + (1 − a·b / 2‖b‖²) b
///
/// Members that pass the same `team` are averaged first. The teams then combine as a tree, in the order of
/// their numbers: (0, 1), (2, 3) and so on, then those results in pairs. Zeros leave a result unchanged.
std::unique_ptr<ops::Backend> make_adasum_backend(const Group& group, int team);

}  // namespace hvd::core
