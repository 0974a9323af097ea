#pragma once

#include <ATen/core/Tensor.h>

#include "job.h"

namespace hvd::test {

/// Row-major, and none for an undefined tensor.
inline std::vector<double> values(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::Tensor flat = tensor.detach().to_dense().to(at::kDouble).contiguous();
  return {flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel()};
}

}  // namespace hvd::test
