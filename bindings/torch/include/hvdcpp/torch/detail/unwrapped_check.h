#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "hvdcpp/torch/detail/gradients.h"

/// Warns if weights that were broadcast drift apart, because their optimizer was never wrapped.
namespace hvd::detail {

/// LibTorch has no hook for the steps of an optimizer, so this looks at one weight in its first backward
/// passes. Once the weight has been updated, the runtime compares it with another rank's.
class UnwrappedCheck final : public torch::autograd::FunctionPreHook {
 public:
  /// Replaces the check that an earlier broadcast has put on this parameter.
  static void watch(const SharedSession& session, const std::string& name, const at::Tensor& parameter) {
    auto& hooks = torch::autograd::impl::hooks(parameter);
    std::erase_if(hooks,
                  [](const auto& hook) { return dynamic_cast<UnwrappedCheck*>(hook.get()) != nullptr; });
    hooks.push_back(std::make_unique<UnwrappedCheck>(session, name, parameter));
  }

  UnwrappedCheck(const SharedSession& session, std::string name, const at::Tensor& parameter)
      : session_(session), name_(std::move(name)), parameter_(parameter.getIntrusivePtr()) {}

  Tensors operator()(const Tensors& gradients) override {
    const std::scoped_lock lock(mutex_);
    if (passes_ < kMostPasses && updates_ < kMostUpdates) look();
    return gradients;
  }

 private:
  /// Each look reads the weight, and waits for its GPU.
  static constexpr int kMostPasses = 64;
  static constexpr int kMostUpdates = 4;

  static bool is_wrapped(Session& session, const at::Tensor& parameter) {
    const auto table = session.adapter_state<HookTable>();
    const auto lock = table->passes().lock();
    return table->is_hooked(parameter);
  }

  void look() {
    ++passes_;
    const SharedSession session = session_.lock();
    const at::Tensor parameter(parameter_.lock());
    if (!session || !parameter.defined() || is_wrapped(*session, parameter)) {
      passes_ = kMostPasses;
      return;
    }
    if (!c_abi::hvdcpp_checks_unwrapped_weights(session->runtime())) return;
    // The weight's version cannot tell of an update, since SGD writes through data().
    const at::Tensor weight = fingerprints({parameter})[0].clone();
    const at::Tensor before = std::exchange(last_weight_, weight);
    if (before.defined() && (before.scalar_type() != weight.scalar_type() || !before.equal(weight))) {
      const std::string key = c10::str(name_, " ", passes_, " ", ++updates_);
      const c_abi::Tensor described = describe(weight, /*is_reduced=*/false);
      ignore(c_abi::hvdcpp_compare_unwrapped_weight(session->runtime(), list_of(key), list_of(name_),
                                                    &described));
    }
    if (passes_ == kMostPasses || updates_ == kMostUpdates) last_weight_.reset();
  }

  const std::weak_ptr<Session> session_;
  const std::string name_;
  /// Weak, because the parameter owns this hook.
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter_;
  std::mutex mutex_;
  int passes_ = 0;
  int updates_ = 0;
  at::Tensor last_weight_;
};

}  // namespace hvd::detail
