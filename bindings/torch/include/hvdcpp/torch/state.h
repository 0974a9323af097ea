#pragma once

#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "hvdcpp/torch/detail/requests.h"
#include "hvdcpp/torch/detail/residuals.h"
#include "hvdcpp/torch/detail/unwrapped_check.h"

namespace hvd {
namespace detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

template <class Items>
void collect(const Items& items, NamedTensors& named) {
  for (const auto& item : items) {
    if constexpr (requires { item.key(); }) {
      named.emplace_back(item.key(), item.value());
    } else {
      named.emplace_back(item.name, item.value);
    }
  }
}

/// Watches the smallest weight that is trained, which costs least to read. Of equal ones it takes the last,
/// since it is the first layers that get frozen.
inline void watch_for_unwrapped_optimizer(const SharedSession& session, const NamedTensors& named) {
  const NamedTensors::value_type* smallest = nullptr;
  for (const auto& item : named) {
    const at::Tensor& tensor = item.second;
    if (!tensor.requires_grad() || !tensor.is_leaf() || tensor.numel() == 0) continue;
    if (smallest == nullptr || tensor.numel() <= smallest->second.numel()) smallest = &item;
  }
  if (smallest != nullptr) UnwrappedCheck::watch(session, smallest->first, smallest->second);
}

inline void broadcast_named(Runtime& runtime, const NamedTensors& named, int root) {
  Terms terms;
  Tensors tensors;
  for (const auto& [name, tensor] : named) {
    check_is_plain(tensor);
    terms.add(c10::str("tensor ", tensors.size()), c10::str("'", name, "' ", dtype_and_shape(tensor)));
    tensors.push_back(tensor);
  }
  const CallOptions options{.name = "broadcast_parameters"};
  terms.agree(*session_of(runtime), options.name);
  start_in_place<Tensors>(torch_session(runtime), Call::broadcast(root, options).blocking(), tensors).wait();
  watch_for_unwrapped_optimizer(session_of(runtime), named);
}

/// An optimizer's archive, or why there is none.
struct SavedState {
  bool is_saved = false;
  std::string bytes;
};

inline SavedState save_state(const torch::optim::Optimizer& optimizer) try {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::string bytes;
  archive.save_to([&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  return {true, std::move(bytes)};
} catch (const std::exception& error) {
  return {false, error.what()};
}

/// Where the state must go. The root's archive names the root's own GPU.
inline std::optional<at::Device> state_device(const torch::optim::Optimizer& optimizer) {
  std::optional<at::Device> device;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (device.value_or(parameter.device()) != parameter.device()) {
        throw UnsupportedError(
            "broadcast_optimizer_state: the parameters are on several devices. Give each its own optimizer.");
      }
      device = parameter.device();
    }
  }
  return device;
}

}  // namespace detail

/// Overwrites each tensor with the root's. It throws on all ranks if they differ in number, dtype or shape.
inline void broadcast_parameters(Runtime& runtime, const std::vector<at::Tensor>& tensors, int root = 0) {
  detail::NamedTensors named;
  for (const at::Tensor& tensor : tensors) named.emplace_back(std::to_string(named.size()), tensor);
  detail::broadcast_named(runtime, named, root);
}

inline void broadcast_parameters(Runtime& runtime, const torch::OrderedDict<std::string, at::Tensor>& tensors,
                                 int root = 0) {
  detail::broadcast_named(runtime, tensors.pairs(), root);
}

/// The parameters and the buffers of a torch::nn::Module or a torch::jit::Module.
template <class Model>
requires requires(const Model& model) { model.named_buffers(); }
void broadcast_parameters(Runtime& runtime, const Model& model, int root = 0) {
  detail::NamedTensors named;
  detail::collect(model.named_parameters(), named);
  detail::collect(model.named_buffers(), named);
  std::sort(named.begin(), named.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  detail::broadcast_named(runtime, named, root);
}

/// Likewise, for a module holder or a pointer.
template <class Holder>
requires requires(const Holder& model) { model->named_buffers(); }
void broadcast_parameters(Runtime& runtime, const Holder& model, int root = 0) {
  broadcast_parameters(runtime, *model, root);
}

/// Gives every rank the root's optimizer state, empty or partial as it may be, and its groups' options. It
/// takes no step. An optimizer of the application's own must override `save` and `load`.
inline void broadcast_optimizer_state(Runtime& runtime, torch::optim::Optimizer& optimizer, int root = 0) {
  const CallOptions options{.name = "broadcast_optimizer_state"};
  const std::optional<at::Device> device = detail::state_device(optimizer);
  Shape sizes;
  for (const auto& group : optimizer.param_groups()) sizes.push_back(std::ssize(group.params()));
  const torch::optim::OptimizerOptions& defaults = optimizer.defaults();
  detail::Terms terms;
  terms.add("the kind of optimizer", c10::demangle(typeid(defaults).name()));
  terms.add("the sizes of the parameter groups", c10::str(at::IntArrayRef(sizes)));
  terms.agree(*session_of(runtime), options.name);

  // The root tells of a failure too, so that the others do not wait for it.
  auto saved = runtime.rank() == root ? detail::save_state(optimizer) : detail::SavedState{};
  int64_t header[] = {saved.is_saved, std::ssize(saved.bytes),
                      static_cast<int64_t>(optimizer.state().size())};
  runtime.broadcast(header, root, options);
  const auto [is_saved, byte_count, state_count] = header;
  saved.bytes.resize(static_cast<size_t>(byte_count));
  runtime.broadcast(TensorView(saved.bytes.data(), DType::kUInt8, {byte_count}), root, options);
  if (is_saved == 0) {
    throw UnsupportedError(
        c10::str(options.name, ": rank ", root, " could not save its state: ", saved.bytes), root);
  }

  torch::serialize::InputArchive archive;
  archive.load_from(saved.bytes.data(), saved.bytes.size(), device);
  std::vector<std::string> keys = archive.keys();
  std::erase(keys, detail::kResidualsKey);
  if (keys.empty() && state_count > 0) {
    throw UnsupportedError(options.name +
                           ": this optimizer has state, but saves none. Override save() and load().");
  }
  if (runtime.rank() == root) return;
  optimizer.state().clear();  // Loading would keep the entries that the root does not have.
  optimizer.load(archive);
}

}  // namespace hvd
