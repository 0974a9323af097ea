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
  AdapterGradients(const c_abi::Gradients& calls, std::vector<std::string> names)
      : calls_(calls), names_(std::move(names)) {}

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
  bool is_final(size_t parameter) override { return ask(calls_.is_final, parameter); }
  std::vector<size_t> replaced() override {
    std::vector<size_t> parameters;
    for (size_t parameter = 0; parameter < names_.size(); ++parameter) {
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
  std::unique_ptr<core::Loan> lend_weights() override { return show(/*weights=*/true); }
  bool weights_were_edited() override { return ask(calls_.weights_were_edited); }
  std::string name_of(size_t parameter) override { return names_.at(parameter); }

 private:
  static c_abi::Indices list_of(core::Indices indices) { return {indices.data(), indices.size()}; }

  void call(auto callback, auto... arguments) const { pass_on(callback(calls_.context, arguments...)); }

  bool ask(auto callback, auto... arguments) const {
    bool answer = false;
    call(callback, arguments..., &answer);
    return answer;
  }

  std::unique_ptr<core::Loan> show(bool weights) const {
    return std::make_unique<AdapterLoan>(calls_, names_.size(), [&](auto* tensors, auto* loan) {
      return calls_.show(calls_.context, weights, tensors, loan);
    });
  }

  const c_abi::Gradients calls_;
  const std::vector<std::string> names_;
};

core::ReducerGroup& group_for(c_abi::Runtime& runtime, int set) {
  if (const auto known = runtime.groups.find(set); known != runtime.groups.end()) return known->second;
  const auto wait = [&runtime](core::Operation& operation) {
    runtime.inner->wait(operation, runtime.interrupt);
  };
  return runtime.groups.try_emplace(set, core::Poll(*runtime.inner, set, wait)).first->second;
}

}  // namespace
}  // namespace hvd::api

namespace hvd::c_abi {

using api::current_failure;

struct Reducer {
  Runtime* runtime;
  core::ReducerGroup* group;
  std::shared_ptr<core::GradientReducer> inner;
};

Failure* hvdcpp_add_reducer(Runtime* runtime, const Reduction* given, Reducer** added) noexcept try {
  const Reduction asked = api::read_struct(given);
  const core::ReducerOptions options{.op = api::to_core(asked.op),
                                     .predivide = asked.predivide,
                                     .passes_per_step = asked.passes_per_step,
                                     .compression = api::to_core(asked.compression)};
  std::vector<std::string> names;
  std::vector<size_t> sizes;
  std::vector<int64_t> previous;
  for (const Parameter& parameter : asked.parameters) {
    names.push_back(api::to_string(parameter.name));
    sizes.push_back(parameter.bytes);
    previous.push_back(parameter.previous);
  }
  auto gradients =
      std::make_unique<api::AdapterGradients>(api::read_struct(asked.gradients), std::move(names));
  core::ReducerGroup& group = api::group_for(*runtime, asked.set);
  const int64_t id = group.agree_on(api::to_core(asked.terms), options, runtime->interrupt);
  auto reducer = group.add(id, sizes, options, std::move(gradients));
  if (asked.predecessor != nullptr) reducer->inherit(*asked.predecessor->inner, previous);
  *added = new Reducer{runtime, &group, std::move(reducer)};
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_tell_reducer(Reducer* reducer, Event event, size_t value) noexcept try {
  core::GradientReducer& self = *reducer->inner;
  switch (event) {
    case Event::kAccumulating:
      if (self.needs_preparation(value)) self.before_accumulation(value);
      break;
    case Event::kAccumulated: self.on_ready(value); break;
    case Event::kCleared: self.on_zero_grad(); break;
    case Event::kLoaded: self.restart(); break;
    case Event::kSyncing: self.set_syncing(value != 0); break;
  }
  return nullptr;
} catch (...) {
  return current_failure(reducer->runtime);
}

Failure* hvdcpp_synchronize_reducers(List<Reducer*> reducers, bool is_step) noexcept try {
  core::ReducerGroup& group = *reducers.items[0]->group;
  std::vector<core::GradientReducer*> in_group;
  for (const Reducer* reducer : reducers) {
    if (reducer->group == &group) in_group.push_back(reducer->inner.get());
  }
  if (is_step) {
    group.step(in_group);
  } else {
    group.synchronize(in_group);
  }
  return nullptr;
} catch (...) {
  return current_failure(reducers.items[0]->runtime);
}

Failure* hvdcpp_end_pass(Runtime* runtime) noexcept try {
  for (auto& [set, group] : runtime->groups) group.end_pass();
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_abandon_pass(Runtime* runtime) noexcept try {
  for (auto& [set, group] : runtime->groups) group.abandon_pass();
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

void hvdcpp_free_reducer(Reducer* reducer) noexcept { delete reducer; }

}  // namespace hvd::c_abi
