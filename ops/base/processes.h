#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

/// What /proc tells of the other processes of this host.
namespace hvd::ops {

/// Equal for processes that can meet on an abstract socket; a host name alone does not prove that.
uint64_t host_identity();
/// Equal only if they also see each other's processes and /dev/shm, as MPI's own shared memory needs.
uint64_t container_identity();

/// 0 if the process has no parent, or is gone.
int parent_of(int pid);

/// Whether the process was started with this "NAME=value" in its environment.
bool was_started_with(int pid, std::string_view assignment);

/// Whether the process runs code from a library whose path holds `fragment`.
bool has_loaded(int pid, std::string_view fragment);

/// A process of this user in another network namespace, where an abstract socket's name starts with `prefix`.
std::optional<int> find_in_other_network(std::string_view prefix);

}  // namespace hvd::ops
