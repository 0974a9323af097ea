#pragma once

#include "core/engine/executor.h"

namespace hvd::core {

/// Runs a kind in which members get different things: all but the all-reduce and the broadcast. `tasks` is
/// one task, or a send and its receive.
///
/// Backends have no calls of their own for the kinds with one sender or one receiver. A gather, a scatter and
/// a send are an alltoall, and a reduce is a reducescatter, in which the other parts are empty.
void execute_in_parts(std::span<const Task> tasks, const Target& target);

}  // namespace hvd::core
