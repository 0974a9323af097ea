#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "ops/cuda/stream.h"

namespace hvd::ops::cuda {

/// A framework's allocator of device memory. The pointer that it gives is null if memory has run out. It
/// gives none if it cannot be used, and the runtime's own pool then serves.
///
/// A block belongs to the given stream: other work may still be using it there, and once the pointer is
/// dropped, only later work of that stream may reuse it. The driver calls it, with the GPU's context current.
using Allocator = std::function<std::optional<std::shared_ptr<void>>(size_t size, int gpu, Stream stream)>;

}  // namespace hvd::ops::cuda
