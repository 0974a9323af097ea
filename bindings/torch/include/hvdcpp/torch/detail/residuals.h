#pragma once

#include <ATen/ops/empty.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <map>

#include "hvdcpp/torch/detail/requests.h"

namespace hvd::detail {

/// The entry of an optimizer's archive that holds one rank's residuals under Compression::kInt8. It is an
/// archive with "version", the "rank" that saved it, and a flat float32 tensor under the index of each
/// parameter that has one.
inline constexpr const char* kResidualsKey = "hvdcpp_residuals";
inline constexpr int64_t kResidualsVersion = 1;

inline Tensors parameters_of(const torch::optim::Optimizer& optimizer) {
  Tensors parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  return parameters;
}

/// It writes nothing on a rank that has none.
inline void save_residuals(c_abi::Reducer* reducer, const Tensors& parameters, int64_t rank,
                           torch::serialize::OutputArchive& archive) {
  torch::serialize::OutputArchive saved(archive.compilation_unit());
  bool has_any = false;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor values = at::empty({parameters[index].numel()}, at::dtype(at::kFloat));
    bool is_held = false;
    check(c_abi::hvdcpp_get_residual(reducer, parameters[index].unsafeGetTensorImpl(),
                                     values.data_ptr<float>(), static_cast<size_t>(values.numel()),
                                     &is_held));
    if (is_held) saved.write(std::to_string(index), values, /*is_buffer=*/true);
    has_any = has_any || is_held;
  }
  if (!has_any) return;
  saved.write("version", c10::IValue(kResidualsVersion));
  saved.write("rank", c10::IValue(rank));
  archive.write(kResidualsKey, saved);
}

/// By the parameters' indices. There are none in another rank's archive, or they would be made up for twice.
inline std::map<size_t, at::Tensor> read_residuals(const Tensors& parameters, int64_t rank,
                                                   torch::serialize::InputArchive& archive) {
  torch::serialize::InputArchive saved;
  if (!archive.try_read(kResidualsKey, saved)) return {};
  c10::IValue version;
  saved.read("version", version);
  if (version.toInt() != kResidualsVersion) {
    throw UnsupportedError(c10::str("DistributedOptimizer: the int8 residuals in this archive have version ",
                                    version, " of the format, and this hvdcpp reads version ",
                                    kResidualsVersion, ". Upgrade hvdcpp."));
  }
  c10::IValue saver;
  saved.read("rank", saver);
  std::map<size_t, at::Tensor> found;
  for (size_t index = 0; saver.toInt() == rank && index < parameters.size(); ++index) {
    at::Tensor values;
    if (!saved.try_read(std::to_string(index), values, /*is_buffer=*/true)) continue;
    if (values.numel() != parameters[index].numel()) {
      throw UnsupportedError(c10::str("DistributedOptimizer: the int8 residual of parameter ", index, " has ",
                                      values.numel(), " elements in this archive, but the parameter has ",
                                      parameters[index].numel(), ". Load the archive of the same model."));
    }
    found[index] = values.to(at::kCPU, at::kFloat).contiguous();
  }
  return found;
}

/// Replaces all of this rank's residuals.
inline void load_residuals(c_abi::Reducer* reducer, const Tensors& parameters, int64_t rank,
                           torch::serialize::InputArchive& archive) {
  const std::map<size_t, at::Tensor> found = read_residuals(parameters, rank, archive);
  for (size_t index = 0; index < parameters.size(); ++index) {
    c_abi::List<float> values{};
    if (const auto entry = found.find(index); entry != found.end()) {
      values = {entry->second.data_ptr<float>(), static_cast<size_t>(entry->second.numel())};
    }
    check(c_abi::hvdcpp_set_residual(reducer, parameters[index].unsafeGetTensorImpl(), values));
  }
}

}  // namespace hvd::detail
