#pragma once

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include <optional>
#include <string>

#include "hvdcpp/options.h"

namespace hvd {

/// How a DistributedOptimizer reduces gradients.
struct DistributedOptions {
  /// `model->named_parameters()`, for errors to name parameters by. Without it they are numbered.
  torch::OrderedDict<std::string, at::Tensor> named_parameters =
      torch::OrderedDict<std::string, at::Tensor>();
  /// A step's passes before this one only accumulate.
  int backward_passes_per_step = 1;
  /// Any but kAdasum and the bitwise ops.
  Op op = Op::kAverage;
  /// For kAverage: gradients are divided by it before the sum, and multiplied by it after.
  double gradient_predivide_factor = 1;
  Compression compression = Compression::kNone;
  /// Whether sparse gradients travel dense. They stay sparse in `grad()`.
  bool sparse_as_dense = false;
  /// By default all ranks. A rank outside the set trains alone.
  std::optional<ProcessSet> process_set{};
};

}  // namespace hvd
