#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "hvdcpp/torch/detail/tensors.h"

/// Hooks into autograd.
namespace hvd::detail {

/// A shared_ptr or an intrusive_ptr, as LibTorch's version has it.
using NodePointer = decltype(torch::autograd::get_current_node());

/// Autograd may be going through a node's hooks at any time, so these are never removed. They do nothing
/// once their action has been destroyed.
using Action = std::function<void()>;

class HookBefore final : public torch::autograd::FunctionPreHook {
 public:
  explicit HookBefore(std::weak_ptr<Action> action) : action_(std::move(action)) {}

  Tensors operator()(const Tensors& inputs) override {
    if (const auto action = action_.lock()) (*action)();
    return inputs;
  }

  bool is_expired() const { return action_.expired(); }

 private:
  std::weak_ptr<Action> action_;
};

class HookAfter final : public torch::autograd::FunctionPostHook {
 public:
  explicit HookAfter(std::weak_ptr<Action> action) : action_(std::move(action)) {}

  Tensors operator()(const Tensors& outputs, const Tensors& /*inputs*/) override {
    if (const auto action = action_.lock()) (*action)();
    return outputs;
  }

 private:
  std::weak_ptr<Action> action_;
};

/// Notices when a backward pass ends or is abandoned, and tells the reducers of one runtime.
class Passes : public std::enable_shared_from_this<Passes> {
 public:
  explicit Passes(SharedSession session) : session_(std::move(session)) {}

  /// Guards the adapter's state for one runtime, since autograd runs a GPU's hooks on a thread of its own.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  bool is_under_way() const { return watched_ != 0 || relay_; }

  /// Call it from within backward.
  void watch() {
    if (watched_ != 0) return;
    watched_ = ++watches_;
    auto end = std::make_shared<EndOfGraph>(weak_from_this(), watched_);
    torch::autograd::Engine::get_default_engine().queue_callback([end] { end->arrive(); });
  }

  /// Catches a pass that threw while autograd held no callback to drop, or has not dropped it yet.
  void abandon_if_over() {
    if (is_under_way() && !is_in_backward()) abandon();
  }

 private:
  /// Autograd calls it when a graph ends. If backward throws, it drops it uncalled.
  class EndOfGraph {
   public:
    EndOfGraph(std::weak_ptr<Passes> passes, uint64_t number) : passes_(std::move(passes)), number_(number) {}
    EndOfGraph(const EndOfGraph&) = delete;
    EndOfGraph& operator=(const EndOfGraph&) = delete;
    ~EndOfGraph() { if_current(&Passes::abandon); }

    void arrive() { if_current(&Passes::on_end_of_graph); }

   private:
    void if_current(void (Passes::*act)()) {
      const auto passes = std::exchange(passes_, {}).lock();
      if (!passes) return;
      const auto lock = passes->lock();
      if (passes->watched_ == number_) std::invoke(act, *passes);
    }

    std::weak_ptr<Passes> passes_;
    uint64_t number_;
  };

  void on_end_of_graph() {
    watched_ = 0;
    relay_.reset();
    if (const NodePointer enclosing = torch::autograd::get_current_node()) return relay_from(*enclosing);
    try {
      check(c_abi::hvdcpp_end_pass(session_->runtime()));
    } catch (...) {
      abandon();
      throw;
    }
  }

  /// A reentrant checkpoint's inner graph has ended, so watch again from the outer one. Old versions of
  /// LibTorch do not call a hook that is put on the running node, hence those on the nodes that follow it.
  void relay_from(torch::autograd::Node& enclosing) {
    relay_ = std::make_shared<Action>([passes = weak_from_this()] {
      const auto self = passes.lock();
      if (!self) return;
      const auto lock = self->lock();
      self->watch();
    });
    enclosing.add_post_hook(std::make_unique<HookAfter>(relay_));
    for (const torch::autograd::Edge& edge : enclosing.next_edges()) {
      if (!edge.function) continue;
      // Remove expired hooks, or a parameter's node would collect one in each pass. That is safe here, since
      // the node cannot run before `enclosing` has ended.
      std::erase_if(edge.function->pre_hooks(), [](const auto& hook) {
        const auto* own = dynamic_cast<const HookBefore*>(hook.get());
        return own != nullptr && own->is_expired();
      });
      edge.function->add_pre_hook(std::make_unique<HookBefore>(relay_));
    }
  }

  void abandon() {
    watched_ = 0;
    relay_.reset();
    ignore(c_abi::hvdcpp_abandon_pass(session_->runtime()));
  }

  const SharedSession session_;
  std::recursive_mutex mutex_;
  /// The number of the callback that autograd holds, or 0.
  uint64_t watched_ = 0;
  uint64_t watches_ = 0;
  std::shared_ptr<Action> relay_;
};

/// Calls two actions around each accumulation into a parameter's gradient, for as long as it lives.
class ParameterHooks {
 public:
  ParameterHooks(const at::Tensor& parameter, Action before, Action after)
      : parameter_(parameter),
        before_(std::make_shared<Action>(std::move(before))),
        after_(std::make_shared<Action>(std::move(after))) {
    // A frozen parameter has no accumulator, but takes this one up again when it is unfrozen.
    const bool is_trainable = parameter.requires_grad();
    parameter.set_requires_grad(true);
    accumulator_ = torch::autograd::impl::grad_accumulator(parameter);
    parameter.set_requires_grad(is_trainable);
    accumulator_->add_pre_hook(std::make_unique<HookBefore>(before_));
    accumulator_->add_post_hook(std::make_unique<HookAfter>(after_));
    own_hook_ = accumulator_->post_hooks().back().get();
  }

  const at::Tensor& parameter() const { return parameter_; }
  /// False once the parameter has moved to another device or dtype, which gives it a new accumulator.
  bool is_attached() const {
    return torch::autograd::impl::try_get_grad_accumulator(parameter_) == accumulator_;
  }
  bool runs_last() const { return accumulator_->post_hooks().back().get() == own_hook_; }

 private:
  at::Tensor parameter_;
  std::shared_ptr<Action> before_;
  std::shared_ptr<Action> after_;
  /// The parameter refers to it only weakly.
  NodePointer accumulator_;
  const torch::autograd::FunctionPostHook* own_hook_ = nullptr;
};

/// Sends each parameter's reports to the reducer that owns it. A runtime has one, which the lock of its
/// `passes()` guards. Hooks stay in place when a parameter changes hands, which may happen inside a hook.
class HookTable : public std::enable_shared_from_this<HookTable> {
 public:
  explicit HookTable(const SharedSession& session) : passes_(std::make_shared<Passes>(session)) {}

  Passes& passes() { return *passes_; }

  /// What an optimizer does if its parameters have changed. Connecting needs all ranks.
  enum class OnChange : uint8_t { kConnect, kExpectGradients };
  using Follower = std::function<void(OnChange)>;

  /// `follow` is called between passes, for as long as it lives.
  void add_follower(const std::shared_ptr<Follower>& follow) {
    std::erase_if(followers_, [](const auto& follower) { return follower.expired(); });
    followers_.push_back(follow);
  }

  /// Lets all optimizers look for changed parameters, in an order that is the same on every rank.
  void follow_all(OnChange on_change = OnChange::kConnect) {
    passes_->abandon_if_over();
    if (passes_->is_under_way()) return;
    for (const auto& follower : followers_) {
      if (const auto follow = follower.lock()) (*follow)(on_change);
    }
  }

  /// Reports `parameter` to `reducer`, as its parameter `index`. `owner` is only compared, by `unhook`.
  void hook(const at::Tensor& parameter, const void* owner, c_abi::Reducer* reducer, size_t index) {
    const c10::TensorImpl* key = parameter.unsafeGetTensorImpl();
    const auto reporting = [&](c_abi::Event event) {
      return [table = weak_from_this(), key, event] {
        if (const auto self = table.lock()) self->report(key, event);
      };
    };
    auto hooks = is_attached(parameter)
                     ? std::move(entries_[key].hooks)
                     : std::make_unique<ParameterHooks>(parameter, reporting(c_abi::Event::kAccumulating),
                                                        reporting(c_abi::Event::kAccumulated));
    entries_[key] = {owner, reducer, index, std::move(hooks), was_written(parameter)};
  }

  /// Has a gradient of `parameter` call `follow_all`, although no reducer knows the parameter yet.
  void expect(const at::Tensor& parameter, const void* owner) {
    if (!is_attached(parameter)) hook(parameter, owner, nullptr, 0);
  }

  /// Does nothing if the parameter has another owner by now.
  void unhook(const at::Tensor& parameter, const void* owner) {
    const auto entry = entries_.find(parameter.unsafeGetTensorImpl());
    if (entry != entries_.end() && entry->second.owner == owner) entries_.erase(entry);
  }

  bool is_hooked(const at::Tensor& parameter) const {
    const auto entry = entries_.find(parameter.unsafeGetTensorImpl());
    return entry != entries_.end() && entry->second.reducer != nullptr && entry->second.hooks->is_attached();
  }

  /// Whether autograd has written to the parameter's gradient while it had hooks.
  bool was_written(const at::Tensor& parameter) const {
    const auto entry = entries_.find(parameter.unsafeGetTensorImpl());
    return entry != entries_.end() && entry->second.was_written;
  }

  /// Calls `visit` with every parameter that has hooks.
  void for_each_parameter(const std::function<void(const at::Tensor&)>& visit) const {
    for (const auto& [key, entry] : entries_) visit(entry.hooks->parameter());
  }

  /// Whether no hook of the application's runs after the one that reports this parameter.
  bool runs_last(const at::Tensor& parameter) const {
    return entries_.at(parameter.unsafeGetTensorImpl()).hooks->runs_last();
  }

 private:
  struct Entry {
    const void* owner = nullptr;
    c_abi::Reducer* reducer = nullptr;
    size_t index = 0;
    std::unique_ptr<ParameterHooks> hooks{};
    bool was_written = false;
  };

  bool is_attached(const at::Tensor& parameter) const {
    const auto entry = entries_.find(parameter.unsafeGetTensorImpl());
    return entry != entries_.end() && entry->second.hooks->is_attached();
  }

  void report(const c10::TensorImpl* key, c_abi::Event event) {
    const auto lock = passes_->lock();
    // An optimizer's add_param_group is not virtual, so this may be the first chance to notice it.
    if (!passes_->is_under_way()) follow_all();
    passes_->watch();
    const auto entry = entries_.find(key);
    if (entry == entries_.end() || entry->second.reducer == nullptr) return;
    if (event == c_abi::Event::kAccumulated) entry->second.was_written = true;
    check(c_abi::hvdcpp_tell_reducer(entry->second.reducer, event, entry->second.index));
  }

  const std::shared_ptr<Passes> passes_;
  std::vector<std::weak_ptr<Follower>> followers_;
  std::unordered_map<const c10::TensorImpl*, Entry> entries_;
};

}  // namespace hvd::detail
