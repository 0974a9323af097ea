#pragma once

#include <cfenv>
#include <functional>
#include <vector>

#include "bindings/python/native/graph/tensorflow_api.h"
#include "ops/tensor.h"

namespace hvd::python::graph::tensorflow {

/// One run of a node: its tensors, and the callback that ends it. TensorFlow keeps the inputs and the outputs
/// alive until `finish`.
class Step {
 public:
  Step(Context* context, DoneCallback* done);

  Context* context() const { return context_; }
  ops::Tensor input(int index) const;
  std::vector<ops::Tensor> inputs() const;

  /// Makes an output like `input`. It has the same memory if nothing else needs that.
  ops::Tensor output_like(const ops::Tensor& input, int index) const;
  /// Makes an output of memory that the runtime has allocated.
  void adopt(int index, ops::OwnedTensor&& result) const;
  void set_integers(int index, const ops::Shape& shape, std::span<const int64_t> values) const;

  /// Call it exactly once, from any thread. With an `error`, the step fails.
  void finish(const std::exception* error = nullptr) const noexcept;

 private:
  Context* context_;
  std::function<void()> done_;
  /// TensorFlow may go on computing inside the callback, and needs its own mode there.
  std::fenv_t float_mode_{};
};

}  // namespace hvd::python::graph::tensorflow
