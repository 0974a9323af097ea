#pragma once

#include <functional>

#include "ops/base/file.h"

namespace hvd::ops {

/// A file descriptor that no forked child keeps, so that it closes when this process ends. Linux has no
/// FD_CLOFORK.
class CloseOnFork {
 public:
  /// No fork happens between the call of `open` and the end of this constructor. errno is as `open` left it.
  explicit CloseOnFork(const std::function<int()>& open);
  CloseOnFork(const CloseOnFork&) = delete;
  CloseOnFork& operator=(const CloseOnFork&) = delete;
  ~CloseOnFork();

  int get() const { return file_.get(); }
  bool is_open() const { return file_.is_open(); }

 private:
  File file_;
};

}  // namespace hvd::ops
