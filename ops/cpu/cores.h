#pragma once

#include <sched.h>

#include <filesystem>
#include <optional>

namespace hvd::ops::cpu {

/// The cores that this process may run on.
cpu_set_t affinity();

/// The cores' worth of time that this process's cgroups allow, rounded down but at least 1.
std::optional<int> quota(const std::filesystem::path& root = "/");

}  // namespace hvd::ops::cpu
