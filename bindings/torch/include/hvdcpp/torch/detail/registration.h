#pragma once

#include <c10/util/hash.h>
#include <torch/optim/optimizer.h>

#include <unordered_map>
#include <unordered_set>

#include "hvdcpp/torch/detail/gradients.h"
#include "hvdcpp/torch/detail/master_copies.h"
#include "hvdcpp/torch/detail/residuals.h"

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
        options_(std::move(options)),
        rank_(runtime.rank()) {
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
    forget_expected();
    reducer_.reset();
  }

  /// All members call it together.
  void on_add_param_group() {
    // Connecting takes time for every parameter, so further groups wait for the next pass or step.
    constexpr size_t kGroupsConnectedAtOnce = 32;
    const auto lock = table_->passes().lock();
    if (optimizer_.param_groups().size() <= kGroupsConnectedAtOnce) return table_->follow_all();
    if (reducer_) expect(optimizer_.param_groups().back().params());
  }

  /// Returns the earlier value.
  bool set_syncing(bool is_syncing) noexcept {
    const auto lock = table_->passes().lock();
    if (reducer_) ignore(c_abi::hvdcpp_tell_reducer(reducer_.get(), c_abi::Event::kSyncing, is_syncing));
    return std::exchange(is_syncing_, is_syncing);
  }

  void on_zero_grad() {
    const auto lock = table_->passes().lock();
    table_->follow_all(HookTable::OnChange::kExpectGradients);
    tell(c_abi::Event::kCleared);
  }
  void on_save(torch::serialize::OutputArchive& archive) const {
    if (has_residuals()) save_residuals(reducer_.get(), parameters_of(optimizer_), rank_, archive);
  }
  void on_load(torch::serialize::InputArchive& archive) {
    if (has_residuals()) load_residuals(reducer_.get(), parameters_of(optimizer_), rank_, archive);
    tell(c_abi::Event::kLoaded);
  }
  void synchronize() {
    complete([](c_abi::Reducer* reducer) { return c_abi::hvdcpp_synchronize_optimizer(reducer, false); });
  }

  /// Calls `plain_step` with gradients that are the same on all members.
  at::Tensor step(const std::function<at::Tensor(Closure)>& plain_step, Closure closure) {
    if (!reducer_) return plain_step(std::move(closure));
    const auto reducing_closure = [&] {
      const at::Tensor loss = closure();
      complete(c_abi::hvdcpp_synchronize_after_closure);
      return reduce_loss(loss);
    };
    if (!closure) {
      complete([](c_abi::Reducer* reducer) { return c_abi::hvdcpp_synchronize_optimizer(reducer, true); });
    }
    at::Tensor loss = plain_step(closure ? Closure(reducing_closure) : nullptr);
    const auto lock = table_->passes().lock();
    gradients_->after_step();
    if (closure) check(c_abi::hvdcpp_end_step_with_closure(reducer_.get()));
    return loss;
  }

 private:
  static bool can_have_gradient(const at::Tensor& parameter) {
    return parameter.is_floating_point() || parameter.is_complex();
  }

  bool has_residuals() const { return reducer_ && options_.compression == Compression::kInt8; }

  bool is_current() const {
    size_t count = 0;
    for (const auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (count == held_.size() || !held_[count++].is_same(parameter)) return false;
      }
    }
    const auto is_hooked = [this](const at::Tensor& parameter) { return table_->is_hooked(parameter); };
    return count == held_.size() && std::all_of(reduced_.begin(), reduced_.end(), is_hooked);
  }

  /// LibTorch has no hook for the start of a pass, so the first gradient of a new parameter must tell us.
  void expect(const Tensors& parameters) {
    for (const at::Tensor& parameter : parameters) {
      if (!can_have_gradient(parameter) || table_->is_hooked(parameter)) continue;
      table_->expect(parameter, this);
      expected_.push_back(parameter);
    }
  }

  void forget_expected() {
    for (const at::Tensor& parameter : std::exchange(expected_, {})) table_->unhook(parameter, this);
  }

  void follow(HookTable::OnChange on_change) {
    if (is_current()) return;
    if (on_change == HookTable::OnChange::kConnect) return connect();
    for (const auto& group : optimizer_.param_groups()) expect(group.params());
    expect(reduced_);
  }

  Groups current_groups() const {
    Groups groups;
    for (const auto& group : optimizer_.param_groups()) {
      std::erase_if(groups.emplace_back(group.params()), std::not_fn(can_have_gradient));
    }
    return groups;
  }

  uint64_t hash_learning_rates() {
    uint64_t hash = 0;
    try {
      for (const auto& group : optimizer_.param_groups()) {
        if (has_learning_rate_) hash = c10::hash_combine(hash, std::hash<double>()(group.options().get_lr()));
      }
    } catch (const c10::Error&) {  // The options of an application's own optimizer need not have one.
      has_learning_rate_ = false;
    }
    return hash;
  }

  /// A parameter that can have a gradient, and the texts that its description refers to.
  struct Listed {
    at::Tensor tensor;
    int32_t group;
    std::string name;
    std::string dtype_and_shape;
    std::string device;
  };

  /// Each parameter whose gradient is reduced, with the first group that holds it or its copy.
  std::vector<Listed> list_parameters(Groups groups, const Replacements& master_copies) const {
    for (const auto& [originals, copies] : master_copies) {
      const TensorSet copied({copies});
      for (Tensors& group : groups) {
        if (copied.lacking(group).size() == group.size()) continue;
        group.insert(group.end(), originals.begin(), originals.end());
      }
    }
    std::unordered_map<const c10::TensorImpl*, std::string> names;
    for (const auto& item : options_.named_parameters) names.emplace(item->unsafeGetTensorImpl(), item.key());
    std::unordered_set<const c10::TensorImpl*> seen;
    std::vector<Listed> listed;
    for (size_t group = 0; group < groups.size(); ++group) {
      for (size_t index = 0; index < groups[group].size(); ++index) {
        const at::Tensor& parameter = groups[group][index];
        const c10::TensorImpl* key = parameter.unsafeGetTensorImpl();
        if (!seen.insert(key).second) continue;
        listed.push_back({parameter, static_cast<int32_t>(group),
                          names.contains(key) ? names[key] : c10::str("group.", group, ".parameter.", index),
                          dtype_and_shape(parameter), c10::str(parameter.device().type())});
      }
    }
    return listed;
  }

  void allreduce_max(const at::Tensor& values) const {
    const ReduceOptions how{
        .op = Op::kMax, .name = "hvdcpp.master_copies", .process_set = options_.process_set};
    start_in_place<at::Tensor>(session_, Call(c_abi::Kind::kAllreduce, how).blocking(), {values}).wait();
  }

  /// An average can safely be repeated, but a sum cannot. All members call this together.
  void leave_copies_out(const Replacements& master_copies, const Tensors& tensors,
                        Gradients& gradients) const {
    if (options_.op == Op::kAverage || master_copies.empty()) return;
    Groups copies;
    for (const Replacement& replacement : master_copies) copies.push_back(replacement.copies);
    const TensorSet copied(copies);
    Tensors found;
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (!copied.contains(tensors[index])) continue;
      gradients.mark_as_copy(index);
      const at::Tensor& gradient = tensors[index].grad();
      if (gradient.defined() && !is_in_backward()) found.push_back(gradient);
    }
    uint64_t hash = 0;
    for (const at::Tensor& each : fingerprints(found)) {
      hash = c10::hash_combine(hash, static_cast<size_t>(each.sum(at::kLong).item<int64_t>()));
    }
    // Gradients that differ between the ranks come from a pass that no hook has seen.
    const at::Tensor extremes = at::empty({2}, at::dtype(at::kLong));
    int64_t* const values = extremes.data_ptr<int64_t>();
    values[0] = static_cast<int64_t>(hash >> 1U);
    values[1] = -values[0];
    allreduce_max(extremes);
    if (values[0] != -values[1]) gradients.reduce_copies_once();
  }

  void connect() {
    Groups groups = current_groups();
    Replacements master_copies = find_master_copies(
        groups_, groups, master_copies_, [this](const at::Tensor& flags) { allreduce_max(flags); });
    const std::vector<Listed> listed = list_parameters(groups, master_copies);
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
    auto gradients = std::make_unique<Gradients>(session_, *table_, reducer_.get(), tensors, options_,
                                                 [this] { return hash_learning_rates(); });
    leave_copies_out(master_copies, tensors, *gradients);
    const c_abi::Gradients callbacks = gradients->callbacks();
    check(c_abi::hvdcpp_connect_optimizer(reducer_.get(), list_of(described), &callbacks));
    if (gradients_ && master_copies.empty() && !is_in_backward()) warn_of_missed_pass(tensors);
    gradients_ = std::move(gradients);
    reduced_ = std::move(tensors);
    groups_ = std::move(groups);
    master_copies_ = std::move(master_copies);
    forget_expected();
    held_.clear();
    for (const auto& group : optimizer_.param_groups()) {
      held_.insert(held_.end(), group.params().begin(), group.params().end());
    }
  }

  /// A pass that reached only parameters with no hooks went unnoticed, and has left their gradients local.
  void warn_of_missed_pass(const Tensors& parameters) const {
    const Tensors added = TensorSet({reduced_}).lacking(parameters);
    const auto was_edited = [](const at::Tensor& parameter) {
      return parameter.grad().defined() && parameter.grad()._version() > 0;
    };
    if (std::none_of(added.begin(), added.end(), was_edited)) return;
    TORCH_WARN(
        "DistributedOptimizer: the gradients of new parameters were changed while they were still local, so "
        "clipping has acted on each rank's own. Call the DistributedOptimizer's zero_grad() after you change "
        "its parameters, and before backward().");
  }

  void tell(c_abi::Event event) {
    const auto lock = table_->passes().lock();
    if (reducer_) check(c_abi::hvdcpp_tell_reducer(reducer_.get(), event, 0));
  }

  void complete(c_abi::Failure* (*reduce)(c_abi::Reducer*)) {
    if (!reducer_) return;
    const auto lock = table_->passes().lock();
    table_->follow_all();
    check(reduce(reducer_.get()));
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
  const int rank_;
  bool is_syncing_ = true;
  bool has_learning_rate_ = true;
  /// As of the last `connect`: all that the groups held, the part that can have gradients, and what is
  /// reduced.
  Tensors held_;
  Groups groups_;
  Tensors reduced_;
  Replacements master_copies_;
  Tensors expected_;
  std::unique_ptr<Gradients> gradients_;
  /// Null on a rank that trains alone. Freeing it calls `gradients_`, to remove the hooks.
  std::unique_ptr<c_abi::Reducer, FreeWith<c_abi::hvdcpp_free_reducer>> reducer_;
  std::shared_ptr<HookTable::Follower> follow_ =
      std::make_shared<HookTable::Follower>([this](HookTable::OnChange on_change) { follow(on_change); });
};

}  // namespace hvd::detail
