#pragma once

#include <torch/optim/optimizer.h>

#include <unordered_map>
#include <unordered_set>

#include "hvdcpp/torch/detail/gradients.h"

namespace hvd::detail {

/// Tells the runtime about an optimizer, and again whenever its parameters have changed. On a rank that
/// trains alone, it does nothing.
class Registration {
 public:
  using Closure = torch::optim::Optimizer::LossClosure;

  Registration(Runtime& runtime, const torch::optim::Optimizer& optimizer, const std::type_info& kind,
               DistributedOptions options)
      : session_(torch_session(runtime)),
        table_(session_->adapter_state<HookTable>()),
        optimizer_(optimizer),
        options_(std::move(options)) {
    const std::string class_name = c10::demangle(kind.name());
    const c_abi::Optimizer described{.set = session_->id_of(options_.process_set),
                                     .op = options_.op,
                                     .predivide = options_.gradient_predivide_factor,
                                     .compression = options_.compression,
                                     .passes_per_step = options_.backward_passes_per_step,
                                     .class_name = list_of(class_name),
                                     .sparse_as_dense = options_.sparse_as_dense};
    check(c_abi::hvdcpp_check_optimizer(&described));
    if (options_.op == Op::kAdasum) {
      throw UnsupportedError("DistributedOptimizer: Adasum is available in Python only. Use Op::kAverage.");
    }
    const bool is_outsider = options_.process_set && !options_.process_set->included();
    if (is_outsider || session_->size_in(options_.process_set) == 1) return;

    const auto lock = table_->passes().lock();
    table_->follow_all();
    c_abi::Reducer* reducer = nullptr;
    check(c_abi::hvdcpp_add_optimizer(session_->runtime(), &described, &reducer));
    reducer_.reset(reducer);
    connect();
    table_->add_follower(follow_);
  }
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

  ~Registration() {  // NOLINT(bugprone-exception-escape): better to end than to leave hooks that dangle.
    const auto lock = table_->passes().lock();
    follow_.reset();
    reducer_.reset();
  }

  /// Connects again if the parameters have changed. All members then do so together.
  void follow() {
    const auto lock = table_->passes().lock();
    table_->follow_all();
  }

  /// Returns the earlier value.
  bool set_syncing(bool is_syncing) noexcept {
    const auto lock = table_->passes().lock();
    if (reducer_) ignore(c_abi::hvdcpp_tell_reducer(reducer_.get(), c_abi::Event::kSyncing, is_syncing));
    return std::exchange(is_syncing_, is_syncing);
  }

  void on_zero_grad() {
    follow();
    tell(c_abi::Event::kCleared);
  }
  void on_load() { tell(c_abi::Event::kLoaded); }
  void synchronize() { complete(/*is_step=*/false); }

  /// Calls `plain_step` with gradients that are the same on all members.
  at::Tensor step(const std::function<at::Tensor(Closure)>& plain_step, Closure closure) {
    if (!reducer_) return plain_step(std::move(closure));
    const auto reducing_closure = [&] {
      const at::Tensor loss = closure();
      complete(/*is_step=*/true);
      return reduce_loss(loss);
    };
    if (!closure) complete(/*is_step=*/true);
    at::Tensor loss = plain_step(closure ? Closure(reducing_closure) : nullptr);
    const auto lock = table_->passes().lock();
    gradients_->after_step();
    return loss;
  }

 private:
  static bool can_have_gradient(const at::Tensor& parameter) {
    return parameter.is_floating_point() || parameter.is_complex();
  }

  bool is_current() const {
    size_t count = 0;
    for (const auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (count == held_.size() || !held_[count++].is_same(parameter)) return false;
        if (can_have_gradient(parameter) && !table_->is_hooked(parameter)) return false;
      }
    }
    return count == held_.size();
  }

  /// A parameter that can have a gradient, and the texts that its description refers to.
  struct Listed {
    at::Tensor tensor;
    int32_t group;
    std::string name;
    std::string dtype_and_shape;
    std::string device;
  };

  /// Each parameter once, with the first group that holds it.
  std::vector<Listed> list_parameters() const {
    std::unordered_map<const c10::TensorImpl*, std::string> names;
    for (const auto& item : options_.named_parameters) names.emplace(item->unsafeGetTensorImpl(), item.key());
    std::unordered_set<const c10::TensorImpl*> seen;
    std::vector<Listed> listed;
    const auto& groups = optimizer_.param_groups();
    for (size_t group = 0; group < groups.size(); ++group) {
      for (size_t index = 0; index < groups[group].params().size(); ++index) {
        const at::Tensor& parameter = groups[group].params()[index];
        const c10::TensorImpl* key = parameter.unsafeGetTensorImpl();
        if (!can_have_gradient(parameter) || !seen.insert(key).second) continue;
        listed.push_back({parameter, static_cast<int32_t>(group),
                          names.contains(key) ? names[key] : c10::str("group.", group, ".parameter.", index),
                          dtype_and_shape(parameter), c10::str(parameter.device().type())});
      }
    }
    return listed;
  }

  void connect() {
    const std::vector<Listed> listed = list_parameters();
    Tensors tensors;
    std::vector<c_abi::OptimizerParameter> described;
    for (const Listed& parameter : listed) {
      tensors.push_back(parameter.tensor);
      described.push_back(
          {.key = parameter.tensor.unsafeGetTensorImpl(),
           .name = list_of(parameter.name),
           .bytes = static_cast<size_t>(parameter.tensor.numel() * parameter.tensor.element_size()),
           .dtype_and_shape = list_of(parameter.dtype_and_shape),
           .device = list_of(parameter.device),
           .group = parameter.group});
    }
    auto gradients = std::make_unique<Gradients>(session_, *table_, reducer_.get(), tensors, options_);
    const c_abi::Gradients callbacks = gradients->callbacks();
    check(c_abi::hvdcpp_connect_optimizer(reducer_.get(), list_of(described), &callbacks));
    gradients_ = std::move(gradients);
    held_.clear();
    for (const auto& group : optimizer_.param_groups()) {
      held_.insert(held_.end(), group.params().begin(), group.params().end());
    }
  }

  void tell(c_abi::Event event) {
    const auto lock = table_->passes().lock();
    if (reducer_) check(c_abi::hvdcpp_tell_reducer(reducer_.get(), event, 0));
  }

  void complete(bool is_step) {
    if (!reducer_) return;
    const auto lock = table_->passes().lock();
    table_->follow_all();
    check(c_abi::hvdcpp_synchronize_optimizer(reducer_.get(), is_step));
  }

  /// A line search must branch alike on all ranks. A rank whose closure gives no number adds zero.
  at::Tensor reduce_loss(const at::Tensor& loss) {
    const bool is_number = loss.defined() && loss.numel() == 1;
    const at::Device device = held_.empty() ? at::kCPU : held_[0].device();
    const at::Tensor value = at::empty({1}, at::dtype(at::kDouble).device(device)).zero_();
    if (is_number) value.copy_(loss.detach().reshape({1}));
    const ReduceOptions how{.op = options_.op, .name = "hvdcpp.loss", .process_set = options_.process_set};
    start_in_place<at::Tensor>(session_, Call(c_abi::Kind::kAllreduce, how).blocking(), {value}).wait();
    if (!is_number) return loss;
    at::Tensor reduced = loss.clone();  // Keeps the graph, for an optimizer that calls backward itself.
    reduced.detach().copy_(value.reshape(loss.sizes()));
    return reduced;
  }

  const SharedSession session_;
  const std::shared_ptr<HookTable> table_;
  const torch::optim::Optimizer& optimizer_;
  const DistributedOptions options_;
  bool is_syncing_ = true;
  Tensors held_;
  std::unique_ptr<Gradients> gradients_;
  /// Null on a rank that trains alone. Freeing it calls `gradients_`, to remove the hooks.
  std::unique_ptr<c_abi::Reducer, FreeWith<c_abi::hvdcpp_free_reducer>> reducer_;
  std::shared_ptr<Action> follow_ = std::make_shared<Action>([this] {
    if (!is_current()) connect();
  });
};

}  // namespace hvd::detail
