#pragma once

#include <memory>

#include "ops/backend.h"
#include "ops/base/waiter.h"

namespace hvd::ops::ccl {

/// Collectives through oneCCL, which must be loaded and configured. This rank is member `self` of `size`.
///
/// `fallback` is another backend of the same members. It carries what oneCCL lacks or would get wrong.
/// A process's oneCCL backends run one at a time.
std::unique_ptr<Backend> make_backend(std::unique_ptr<Backend> fallback, int self, int size,
                                      const Waiter& waiter);

}  // namespace hvd::ops::ccl
