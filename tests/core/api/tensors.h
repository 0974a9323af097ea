#pragma once

#include <torch/cuda.h>
#include <torch/types.h>

#include <cstdlib>

#include "job.h"

namespace hvd::test {

/// Where this rank keeps its tensors: on a GPU if HVDCPP_TEST_DEVICE is set.
inline at::Device device() {
  if (std::getenv("HVDCPP_TEST_DEVICE") == nullptr) return at::kCPU;
  const int rank = std::stoi(std::getenv("HOROVOD_LOCAL_RANK"));
  return {at::kCUDA, static_cast<at::DeviceIndex>(rank % static_cast<int>(torch::cuda::device_count()))};
}

// LibTorch has no default device, so these stand in for its factories.
inline at::Tensor full(at::IntArrayRef shape, const at::Scalar& value, at::TensorOptions options = {}) {
  return torch::full(shape, value, options.device(device()));
}
inline at::Tensor ones(at::IntArrayRef shape, at::TensorOptions options = {}) {
  return test::full(shape, 1.0, options);
}
inline at::Tensor zeros(at::IntArrayRef shape, at::TensorOptions options = {}) {
  return test::full(shape, 0.0, options);
}
inline at::Tensor randn(at::IntArrayRef shape, at::TensorOptions options = {}) {
  return torch::randn(shape, options.device(device()));
}
inline at::Tensor arange(const at::Scalar& end) { return torch::arange(end, device()); }

/// Row-major, and none for an undefined tensor.
inline std::vector<double> values(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::Tensor flat = tensor.detach().cpu().to_dense().to(at::kDouble).contiguous();
  return {flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel()};
}

}  // namespace hvd::test
