#pragma once

#include <pybind11/pybind11.h>

#include <deque>
#include <memory>
#include <vector>

#include "core/runtime.h"
#include "core/training/optimizer_registry.h"

namespace hvd::python {

namespace py = pybind11;

/// Runs Python's signal handlers, so that Ctrl-C ends a wait. Call it without the GIL.
const core::Check& check_signals();

/// A runtime, and the tensors that it still uses although Python has dropped their operations.
/// Python objects are only ever released here, on a thread that holds the GIL.
class Session {
 public:
  /// Blocks, without the GIL, until all ranks have arrived.
  Session(const core::Launch& launch, core::Options options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  core::Runtime& runtime() { return *runtime_; }
  const std::shared_ptr<core::Runtime>& shared_runtime() const { return runtime_; }

  /// Waits without the GIL.
  void wait(core::Operation& operation);
  /// Holds `tensors` for as long as the operation uses them.
  void keep_alive(core::Handle operation, py::object tensors);
  /// Releases the tensors from `keep_alive` whose operations have finished with them.
  void release_orphans();
  void shutdown();
  void set_optimizers(std::weak_ptr<core::OptimizerRegistry> optimizers) {
    optimizers_ = std::move(optimizers);
  }

 private:
  std::deque<std::pair<core::Handle, py::object>> orphans_;
  std::shared_ptr<core::Runtime> runtime_;
  std::weak_ptr<core::OptimizerRegistry> optimizers_;
};

using Terms = std::vector<std::pair<std::string, std::string>>;
std::vector<core::Term> to_terms(const Terms& pairs);

void bind_session(py::module_& module);
/// Call it after `bind_session`.
void bind_submit(py::module_& module);
void bind_group(py::module_& module);
void bind_reducer(py::module_& module);

}  // namespace hvd::python
