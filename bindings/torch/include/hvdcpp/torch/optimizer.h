#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <utility>

#include "hvdcpp/torch/detail/registration.h"
#include "hvdcpp/torch/options.h"

namespace hvd {

/// While it lives, `backward()` only accumulates on this rank. Ranks may differ in how often they do so.
class [[nodiscard]] NoSync {
 public:
  explicit NoSync(detail::Registration& registration)
      : registration_(registration), was_syncing_(registration.set_syncing(false)) {}
  NoSync(const NoSync&) = delete;
  NoSync& operator=(const NoSync&) = delete;
  ~NoSync() { registration_.set_syncing(was_syncing_); }

 private:
  detail::Registration& registration_;
  bool was_syncing_;
};

/// A data-parallel optimizer. From its construction on, gradients are averaged over the ranks when
/// `backward()` returns, and `step()` reduces what is still local. It does not copy weights: call
/// `broadcast_parameters` for that.
///
/// It takes over a `Plain` and is one, so schedulers, torch::save and loops over an `Optimizer&` work on it:
///
///     hvd::DistributedOptimizer optimizer(runtime, torch::optim::Adam(model->parameters()));
template <class Plain = torch::optim::Optimizer>
class DistributedOptimizer : public Plain {
 public:
  /// All members of the process set call it together. It throws if their parameters differ.
  DistributedOptimizer(Runtime& runtime, Plain&& plain, DistributedOptions options = {})
      : Plain(std::move(plain)), registration_(runtime, *this, typeid(Plain), std::move(options)) {}

  /// A closure's loss is reduced like the gradients.
  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    return registration_.step([this](auto reducing) { return Plain::step(std::move(reducing)); },
                              std::move(closure));
  }

  void zero_grad(bool set_to_none = true) {
    registration_.on_zero_grad();
    Plain::zero_grad(set_to_none);
  }

  /// All members call it together.
  void add_param_group(const torch::optim::OptimizerParamGroup& group) {
    Plain::add_param_group(group);
    registration_.on_add_param_group();
  }

  /// With Compression::kInt8, the archive also gets this rank's residuals.
  void save(torch::serialize::OutputArchive& archive) const override {
    Plain::save(archive);
    registration_.on_save(archive);
  }

  /// Loads on this rank alone; `broadcast_optimizer_state` gives the state to the others.
  void load(torch::serialize::InputArchive& archive) override {
    Plain::load(archive);
    registration_.on_load(archive);
  }

  /// Reduces the gradients that are still local. After an ordinary `backward()` there are none.
  void synchronize() { registration_.synchronize(); }
  NoSync no_sync() { return NoSync(registration_); }

 private:
  detail::Registration registration_;
};

/// The same around an optimizer that lives elsewhere and outlives it, such as one chosen at run time. Call
/// `step()` here; schedulers and `broadcast_optimizer_state` take the plain one. torch::save and torch::load
/// take either, but only this one has the residuals of Compression::kInt8.
///
///     std::unique_ptr<torch::optim::Optimizer> plain = make_optimizer(config);
///     hvd::DistributedOptimizer optimizer(runtime, *plain);
template <>
class DistributedOptimizer<torch::optim::Optimizer> {
 public:
  DistributedOptimizer(Runtime& runtime, torch::optim::Optimizer& plain, DistributedOptions options = {})
      : plain_(plain), registration_(runtime, plain, typeid(plain), std::move(options)) {}

  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) {
    return registration_.step([this](auto reducing) { return plain_.step(std::move(reducing)); },
                              std::move(closure));
  }

  void zero_grad(bool set_to_none = true) {
    registration_.on_zero_grad();
    plain_.zero_grad(set_to_none);
  }

  void add_param_group(const torch::optim::OptimizerParamGroup& group) {
    plain_.add_param_group(group);
    registration_.on_add_param_group();
  }

  void synchronize() { registration_.synchronize(); }
  NoSync no_sync() { return NoSync(registration_); }
  torch::optim::Optimizer& plain() const { return plain_; }

  friend torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                     const DistributedOptimizer& optimizer) {
    optimizer.plain_.save(archive);
    optimizer.registration_.on_save(archive);
    return archive;
  }

  friend torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                    DistributedOptimizer& optimizer) {
    optimizer.plain_.load(archive);
    optimizer.registration_.on_load(archive);
    return archive;
  }

 private:
  torch::optim::Optimizer& plain_;
  detail::Registration registration_;
};

DistributedOptimizer(Runtime&, torch::optim::Optimizer&, DistributedOptions = {})->DistributedOptimizer<>;

}  // namespace hvd
