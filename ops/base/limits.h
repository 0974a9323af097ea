#pragma once

#include <cstddef>
#include <string>

namespace hvd::ops {

/// Sentences that name the limits of this process which can cause this errno, and how to raise them. Each
/// starts with a space. Empty if no such limit is set.
std::string limits_behind(int error);

/// Whether `ulimit -f` allows a file of this size. Trying it out would raise SIGXFSZ.
bool is_file_size_allowed(size_t bytes);

}  // namespace hvd::ops
