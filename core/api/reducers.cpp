#include "core/api/boundary.h"
#include "ops/cpu/checksum.h"

namespace hvd::api {
namespace {

class AdapterLoan final : public core::Loan {
 public:
  /// `borrow(tensors, loan)` calls the adapter.
  template <class Borrow>
  AdapterLoan(const c_abi::Gradients& calls, size_t count, const Borrow& borrow)
      : settle_(calls.settle), tensors_(count), loan_(nullptr, calls.release) {
    c_abi::Loan loan = nullptr;
    pass_on(borrow(tensors_.data(), &loan));
    loan_.reset(loan);
  }

  std::vector<core::Tensor> tensors() override {
    return to_core(c_abi::List<c_abi::Tensor>{tensors_.data(), tensors_.size()});
  }
  void settle() override { pass_on(settle_(loan_.get())); }

 private:
  c_abi::Thrown (*settle_)(c_abi::Loan);
  std::vector<c_abi::Tensor> tensors_;
  std::unique_ptr<void, void (*)(void*)> loan_;
};

class AdapterGradients final : public core::Gradients {
 public:
  AdapterGradients(const c_abi::Gradients* calls, size_t count) : calls_(read_struct(calls)), count_(count) {}

  void hook(core::Indices parameters) override {
    if (calls_.hook != nullptr) call(calls_.hook, list_of(parameters));
  }
  std::vector<int> forms(core::Indices parameters) override {
    std::vector<int> forms(parameters.size());
    call(calls_.forms, list_of(parameters), forms.data());
    return forms;
  }
  std::unique_ptr<core::Loan> lend(core::Indices parameters, bool in_pass) override {
    return std::make_unique<AdapterLoan>(calls_, parameters.size(), [&](auto* tensors, auto* loan) {
      return calls_.lend(calls_.context, list_of(parameters), in_pass, tensors, loan);
    });
  }
  void reduce_sparse(size_t parameter, int sparse_dims, const std::string& name) override {
    call(calls_.reduce_sparse, parameter, sparse_dims, c_abi::Text{name.data(), name.size()});
  }
  void make_sparse(size_t parameter, int sparse_dims) override {
    call(calls_.make_sparse, parameter, sparse_dims);
  }
  bool is_final(size_t parameter) override { return ask(calls_.is_final, parameter); }
  std::vector<size_t> replaced() override {
    std::vector<size_t> parameters;
    for (size_t parameter = 0; parameter < count_; ++parameter) {
      if (ask(calls_.is_replaced, parameter)) parameters.push_back(parameter);
    }
    return parameters;
  }
  /// A hook in C++ costs so little that every parameter has one.
  void guard(core::Indices /*parameters*/) override {}
  void set_aside(size_t parameter) override { call(calls_.set_aside, parameter); }
  void put_back(size_t parameter) override { call(calls_.put_back, parameter); }
  void scale(size_t parameter, double factor) override { call(calls_.scale, parameter, factor); }
  uint64_t checksum() override {
    const std::unique_ptr<core::Loan> values = show(/*weights=*/false);
    uint64_t sum = 0;
    for (const core::Tensor& tensor : values->tensors()) sum = ops::cpu::checksum(tensor, sum);
    return sum;
  }
  void remember() override { call(calls_.remember); }
  bool is_remembered(size_t parameter) override { return ask(calls_.is_remembered, parameter); }
  void note(core::Indices parameters) override {
    if (has_checks()) call(calls_.note, list_of(parameters));
  }
  Change change(bool may_read) override {
    auto change = c_abi::Change::kNone;
    if (has_checks()) call(calls_.change, may_read, &change);
    return static_cast<Change>(change);
  }
  uint64_t hyperparameters() override {
    uint64_t hash = 0;
    if (has_checks()) call(calls_.hyperparameters, &hash);
    return hash;
  }
  bool ends_in_good_order() override { return has_checks() && std::uncaught_exceptions() == 0; }
  std::unique_ptr<core::Loan> lend_weights() override { return show(/*weights=*/true); }
  bool weights_were_edited() override { return ask(calls_.weights_were_edited); }

 private:
  static c_abi::Indices list_of(core::Indices indices) { return {indices.data(), indices.size()}; }

  /// False for a program that was built against the first release.
  bool has_checks() const { return calls_.note != nullptr; }

  void call(auto callback, auto... arguments) const { pass_on(callback(calls_.context, arguments...)); }

  bool ask(auto callback, auto... arguments) const {
    bool answer = false;
    call(callback, arguments..., &answer);
    return answer;
  }

  std::unique_ptr<core::Loan> show(bool weights) const {
    return std::make_unique<AdapterLoan>(calls_, count_, [&](auto* tensors, auto* loan) {
      return calls_.show(calls_.context, weights, tensors, loan);
    });
  }

  const c_abi::Gradients calls_;
  const size_t count_;
};

core::OptimizerInfo checked_info(const c_abi::Optimizer& optimizer) {
  const core::ReducerOptions options{.op = to_core(optimizer.op),
                                     .predivide = optimizer.predivide,
                                     .passes_per_step = optimizer.passes_per_step,
                                     .compression = to_core(optimizer.compression),
                                     .sparse_as_dense = optimizer.sparse_as_dense};
  core::check_options(options);
  return {options, to_string(optimizer.class_name), std::string(core::name_of(options.compression))};
}

/// The optimizer is closed when the last copy of the result is gone.
std::shared_ptr<core::RegisteredOptimizer> open_optimizer(const c_abi::Runtime& runtime, int set,
                                                          core::OptimizerInfo info) {
  const auto optimizer =
      std::make_shared<core::RegisteredOptimizer>(runtime.optimizers, set, std::move(info));
  const std::shared_ptr<void> closer(nullptr, [optimizer](void* /*null*/) { optimizer->close(); });
  return {closer, optimizer.get()};
}

/// A key that no other parameter has. It is odd, which no tensor's address is.
uintptr_t unique_key() {
  static std::atomic<uintptr_t> count = 0;
  return 2 * count++ + 1;
}

core::TrainingPhase phase_of(bool is_step) {
  return is_step ? core::TrainingPhase::kStep : core::TrainingPhase::kSynchronize;
}

}  // namespace
}  // namespace hvd::api

namespace hvd::c_abi {

using api::current_failure;

struct Reducer {
  Runtime* runtime;
  /// One from hvdcpp_add_reducer shares this with its predecessor, and has made up keys for its parameters.
  std::shared_ptr<core::RegisteredOptimizer> optimizer;
  std::vector<uintptr_t> keys{};
};

Failure* hvdcpp_check_optimizer(const Optimizer* given) noexcept try {
  api::checked_info(api::read_struct(given));
  return nullptr;
} catch (...) {
  return current_failure(nullptr);
}

Failure* hvdcpp_add_optimizer(Runtime* runtime, const Optimizer* given, Reducer** added) noexcept try {
  const Optimizer asked = api::read_struct(given);
  *added = new Reducer{runtime, api::open_optimizer(*runtime, asked.set, api::checked_info(asked))};
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_connect_optimizer(Reducer* reducer, List<OptimizerParameter> listed,
                                  const Gradients* gradients) noexcept try {
  std::vector<core::ParameterInfo> parameters;
  for (const OptimizerParameter& parameter : listed) {
    parameters.push_back({.key = reinterpret_cast<uintptr_t>(parameter.key),
                          .name = api::to_string(parameter.name),
                          .bytes = parameter.bytes,
                          .dtype_and_shape = api::to_string(parameter.dtype_and_shape),
                          .device = api::to_string(parameter.device),
                          .group = parameter.group});
  }
  reducer->optimizer->connect(parameters, std::make_unique<api::AdapterGradients>(gradients, listed.count));
  return nullptr;
} catch (...) {
  return current_failure(reducer->runtime);
}

Failure* hvdcpp_synchronize_optimizer(Reducer* reducer, bool is_step) noexcept try {
  reducer->optimizer->synchronize(api::phase_of(is_step));
  return nullptr;
} catch (...) {
  return current_failure(reducer->runtime);
}

Failure* hvdcpp_synchronize_after_closure(Reducer* reducer) noexcept try {
  reducer->optimizer->synchronize_after_closure();
  return nullptr;
} catch (...) {
  return current_failure(reducer->runtime);
}

Failure* hvdcpp_end_step_with_closure(Reducer* reducer) noexcept try {
  reducer->optimizer->end_step_with_closure();
  return nullptr;
} catch (...) {
  return current_failure(reducer->runtime);
}

Failure* hvdcpp_tell_reducer(Reducer* reducer, Event event, size_t value) noexcept try {
  core::RegisteredOptimizer& optimizer = *reducer->optimizer;
  switch (event) {
    case Event::kAccumulating: optimizer.before_accumulation(value); break;
    case Event::kAccumulated: optimizer.on_ready(value); break;
    case Event::kCleared: optimizer.on_zero_grad(); break;
    case Event::kLoaded: optimizer.restart_pass_count(); break;
    case Event::kSyncing: optimizer.set_syncing(value != 0); break;
  }
  return nullptr;
} catch (...) {
  return current_failure(reducer->runtime);
}

Failure* hvdcpp_end_pass(Runtime* runtime) noexcept try {
  runtime->optimizers->end_pass();
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_abandon_pass(Runtime* runtime) noexcept try {
  runtime->optimizers->abandon_pass();
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

void hvdcpp_free_reducer(Reducer* reducer) noexcept { delete reducer; }

Failure* hvdcpp_get_residual(Reducer* reducer, const void* key, float* values, size_t count,
                             bool* is_held) noexcept try {
  *is_held = reducer->optimizer->residuals().of(reinterpret_cast<uintptr_t>(key))->copy_to({values, count});
  return nullptr;
} catch (...) {
  return current_failure(reducer->runtime);
}

Failure* hvdcpp_set_residual(Reducer* reducer, const void* key, List<float> values) noexcept try {
  reducer->optimizer->residuals().of(reinterpret_cast<uintptr_t>(key))->assign({values.items, values.count});
  return nullptr;
} catch (...) {
  return current_failure(reducer->runtime);
}

Failure* hvdcpp_add_reducer(Runtime* runtime, const Reduction* given, Reducer** added) noexcept try {
  const Reduction asked = api::read_struct(given);
  const Reducer* const predecessor = asked.predecessor;
  const Optimizer options{.op = asked.op,
                          .predivide = asked.predivide,
                          .compression = asked.compression,
                          .passes_per_step = asked.passes_per_step};
  Reducer reducer{runtime, predecessor != nullptr
                               ? predecessor->optimizer
                               : api::open_optimizer(*runtime, asked.set, api::checked_info(options))};
  // With keys of their own, no parameter counts as shared, so the adapter alone decides who owns it.
  std::vector<core::ParameterInfo> parameters;
  for (const Parameter& parameter : asked.parameters) {
    const bool is_inherited = predecessor != nullptr && parameter.previous >= 0;
    reducer.keys.push_back(is_inherited ? predecessor->keys.at(parameter.previous) : api::unique_key());
    parameters.push_back(
        {.key = reducer.keys.back(), .name = api::to_string(parameter.name), .bytes = parameter.bytes});
  }
  reducer.optimizer->connect(parameters,
                             std::make_unique<api::AdapterGradients>(asked.gradients, parameters.size()),
                             api::to_core(asked.terms));
  *added = new Reducer(std::move(reducer));
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_synchronize_reducers(List<Reducer*> reducers, bool is_step) noexcept try {
  std::vector<core::RegisteredOptimizer*> co_owners;
  for (size_t i = 1; i < reducers.count; ++i) co_owners.push_back(reducers.items[i]->optimizer.get());
  reducers.items[0]->optimizer->synchronize(api::phase_of(is_step), co_owners);
  return nullptr;
} catch (...) {
  return current_failure(reducers.items[0]->runtime);
}

}  // namespace hvd::c_abi
