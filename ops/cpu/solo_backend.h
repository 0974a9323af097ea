#pragma once

#include <memory>

#include "ops/backend.h"

namespace hvd::ops {

/// The backend of a process set with one member. In place and unscaled, it touches no memory.
std::unique_ptr<Backend> make_solo_backend();

}  // namespace hvd::ops
