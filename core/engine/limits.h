#pragma once

#include <cstddef>

/// Far above real use. They turn a runaway loop into an error before it exhausts the memory.
namespace hvd::core {

inline constexpr size_t kLongestName = size_t{16} << 10;
inline constexpr size_t kMostPendingRequests = 200'000;

}  // namespace hvd::core
