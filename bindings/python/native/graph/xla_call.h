#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "bindings/python/native/graph/calls.h"
#include "bindings/python/native/graph/xla_ffi.h"

namespace hvd::python::xla {

/// Throws the error that a function of XLA's has returned, if there is one.
void check(const Api& api, Error* error);

/// Reads one custom call. Tokens among its operands and results only order the calls, and are left out.
/// So are as many of the last ones as the attribute `ignored` says, which TensorFlow uses in place of tokens.
///
/// Both targets take the attributes `name` and `process_set`. `hvdcpp_collective` needs `kind`, and takes
/// `op`, `prescale`, `postscale`, `root`, `compression`, `splits`, the `members` and the `rank` that it
/// was compiled for, and `terms`, in which subjects and values alternate line by line.
/// `hvdcpp_check_replicas` takes `model`, and `labels` with a line for each operand.
class Call {
 public:
  Call(const CallFrame& frame, ops::Device device);

  /// To be run one after the other. An alltoall has one for each tensor, and any other kind one in all.
  std::vector<core::Collective> collectives() const;
  graph::Weights weights() const;
  /// Whether the attribute `blocking` is set. That saves two changes of thread, but is safe only in a
  /// program whose calls are all ordered by tokens.
  bool is_blocking() const { return integer("blocking", 0) != 0; }

 private:
  std::vector<ops::Tensor> tensors(const Buffers& buffers) const;
  const void* find(std::string_view name, AttributeType type) const;
  template <class T>
  T scalar(std::string_view name, DataType dtype, T fallback) const;
  int64_t integer(std::string_view name, int64_t fallback) const;
  template <class Enum>
  Enum choice(std::string_view name, Enum fallback, Enum last) const;
  std::string text(std::string_view name) const;
  std::vector<std::string> lines(std::string_view name) const;
  std::optional<std::vector<int64_t>> integers(std::string_view name) const;

  const CallFrame& frame_;
  const ops::Device device_;
  int gpu_ = 0;
  std::optional<core::Stream> stream_;
};

}  // namespace hvd::python::xla
