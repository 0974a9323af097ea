#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <memory>
#include <optional>

#include "core/runtime.h"

/// Collectives as the nodes of a framework's graph ask for them, for TensorFlow's kernels and XLA's handlers.
/// All of this is thread-safe, and none of it needs the GIL.
namespace hvd::python::graph {

/// The runtime of `hvd.init()`. Without one it throws kNotRunning.
std::shared_ptr<core::Runtime> runtime();

/// What `call` throws, if anything. No exception may pass into a framework's C interface.
template <class Call>
std::optional<core::Error> error_of(const Call& call) try {
  call();
  return std::nullopt;
} catch (const core::Error& error) {
  return error;
} catch (const std::exception& error) {
  return core::Error(core::ErrorCode::kSystem, error.what());
}

/// Called exactly once. The operation may be null with an `error`, and in a comparison. It must not throw or
/// wait for a collective.
using Done = std::function<void(core::Operation* operation, const core::Error* error)>;

/// Submits a collective and returns at once, so that a graph's nodes can be open in any order. Only a graph
/// that keeps its calls in order may leave out the name. The tensors must stay alive until `done`, which runs
/// on a thread of hvdcpp's, or before this returns.
void start(core::Collective&& collective, Done done) noexcept;

/// Blocks until the collective is done, and throws its error. With CUDA tensors, which need
/// `Collective::stream`, it returns once that stream waits for the result.
core::Handle run(core::Collective&& collective);

/// A model's weights before an update, which all members should have alike.
struct Weights {
  /// The same in each step, and on each member.
  std::string name;
  int set = core::kGlobalSet;
  std::vector<ops::Tensor> tensors;
  /// What the report calls each tensor.
  std::vector<std::string> labels;
  /// As in Collective.
  std::optional<core::Stream> stream;
  /// Keeps apart the steps of models that share a name. It is not sent, so members may differ in it.
  std::string model;
};

/// The replica check, for each step. It reads the weights only now and then, and before it returns. The first
/// step is spared, since Horovod's scripts broadcast after it. A difference is a kMismatch or a warning, as
/// HVDCPP_CHECK_REPLICAS says.
void start_comparison(const Weights& weights, Done done) noexcept;
void run_comparison(const Weights& weights);

/// Whether a graph has made a call in this process, or an adapter has said that one may be about to.
bool is_in_use();

/// Call these after `bind_session`.
void bind_calls(pybind11::module_& module);
void bind_comparison(pybind11::module_& module);

}  // namespace hvd::python::graph
