#pragma once

#include <span>
#include <vector>

#include "ops/backend.h"

namespace hvd::core {

/// An all-to-all broadcast in host memory: member m is the root of `pieces[m]`, and `self` is this member.
///
/// All roots send at once, so both directions of a link are busy. Large pieces travel where they lie, and
/// the rest goes through a few MiB of staging memory.
void broadcast_from_all(std::span<const std::vector<ops::Piece>> pieces, size_t self, ops::Backend& backend);

}  // namespace hvd::core
