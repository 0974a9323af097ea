#pragma once

#include <optional>
#include <string_view>

#include "ops/base/close_on_fork.h"

namespace hvd::ops {

/// Holds a name that the other processes of this host can look up, as an abstract socket. The name is free
/// again when this object or its process ends. No child process inherits it, not even a forked one.
class HeldName {
 public:
  /// Holds nothing if the name is taken.
  explicit HeldName(std::string_view name);

  /// Holds the name until the process ends.
  static void keep(std::string_view name);

  /// The process of this user that holds the name, or `kUnknownHolder`.
  static std::optional<int> holder(std::string_view name);
  /// The name is held, but by a process in another pid namespace, or it has been looked up so often that the
  /// socket's backlog is full.
  static constexpr int kUnknownHolder = 0;

 private:
  std::optional<CloseOnFork> socket_;
};

}  // namespace hvd::ops
