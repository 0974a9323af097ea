#pragma once

#include <cfenv>

namespace hvd::python::graph {

/// TensorFlow and XLA compute with denormal numbers flushed to zero, and hvdcpp without. Each side must keep
/// its own mode on the other's threads, or the last bits of a result would depend on timing, and differ
/// between ranks.
class FloatMode {
 public:
  explicit FloatMode(const std::fenv_t* mode) {
    std::fegetenv(&before_);
    std::fesetenv(mode);
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() { std::fesetenv(&before_); }

  const std::fenv_t& before() const { return before_; }

 private:
  std::fenv_t before_{};
};

}  // namespace hvd::python::graph
