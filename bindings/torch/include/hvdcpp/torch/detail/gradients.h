#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <optional>

#include "hvdcpp/torch/detail/digests.h"
#include "hvdcpp/torch/detail/hooks.h"
#include "hvdcpp/torch/detail/overlaps.h"
#include "hvdcpp/torch/detail/requests.h"
#include "hvdcpp/torch/options.h"

namespace hvd::detail {

/// Tensors that the runtime works on, and the gradients for which some of them stand in.
struct Loan {
  Tensors lent;
  std::vector<std::pair<at::Tensor, at::Tensor>> stand_ins;

  void settle() const {
    for (const auto& [gradient, stand_in] : stand_ins) gradient.detach().copy_(stand_in);
  }
};

/// Recognises a tensor without keeping its memory alive.
class Identity {
 public:
  Identity() = default;
  explicit Identity(const at::Tensor& tensor) : weak_(tensor.getIntrusivePtr()) {}

  bool is_set() const { return weak_._unsafe_get_target() != c10::UndefinedTensorImpl::singleton(); }
  bool is(const at::Tensor& tensor) const {
    return weak_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weak_{at::Tensor().getIntrusivePtr()};
};

/// The hooks and tensors of a fixed list of parameters. c_abi::Gradients describes the methods.
class Gradients {
 public:
  struct Parameter {
    at::Tensor tensor;
    at::Tensor aside{};
    Identity reduced{};
    Identity remembered{};
    int64_t remembered_version = 0;
    bool is_copy = false;
  };

  Gradients(SharedSession session, HookTable& table, c_abi::Reducer* reducer, const Tensors& tensors,
            const DistributedOptions& options, std::function<uint64_t()> hash_hyperparameters)
      : session_(std::move(session)),
        table_(table),
        reducer_(reducer),
        options_(options),
        hash_hyperparameters_(std::move(hash_hyperparameters)) {
    for (const at::Tensor& tensor : tensors) parameters_.push_back({tensor});
  }
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;

  /// A master copy's gradient is taken from one that has been summed, so it is not reduced. That ends as soon
  /// as autograd writes to it, since it is then no copy after all.
  void mark_as_copy(size_t index) { parameters_[index].is_copy = true; }
  /// Until the next step, the copies' gradients are reduced all the same.
  void reduce_copies_once() { reduces_copies_ = true; }

  /// The optimizer has written the weights.
  void after_step() {
    versions_after_step_ = weight_versions();
    reduces_copies_ = false;
  }

  c_abi::Gradients callbacks() {
    return {.context = this,
            .forms = method<&Gradients::forms>,
            .lend = method<&Gradients::lend>,
            .settle = [](void* loan) { return catching([&] { static_cast<Loan*>(loan)->settle(); }); },
            .release = [](void* loan) { delete static_cast<Loan*>(loan); },
            .reduce_sparse = method<&Gradients::reduce_sparse>,
            .set_aside = method<&Gradients::set_aside>,
            .put_back = method<&Gradients::put_back>,
            .scale = method<&Gradients::scale>,
            .remember = method<&Gradients::remember>,
            .is_remembered = method<&Gradients::is_remembered>,
            .is_final = method<&Gradients::is_final>,
            .is_replaced = method<&Gradients::is_replaced>,
            .show = method<&Gradients::show>,
            .weights_were_edited = method<&Gradients::weights_were_edited>,
            .hook = method<&Gradients::hook>,
            .make_sparse = method<&Gradients::make_sparse>,
            .note = method<&Gradients::note>,
            .change = method<&Gradients::change>,
            .hyperparameters = method<&Gradients::hyperparameters>};
  }

 private:
  struct Noted {
    size_t index = 0;
    Identity identity{};
    int64_t version = 0;
    size_t sample = 0;
  };

  template <auto Method, class... Arguments>
  static c_abi::Thrown method(void* self, Arguments... arguments) {
    return catching([&] { (static_cast<Gradients*>(self)->*Method)(arguments...); });
  }

  at::Tensor& gradient(size_t index) { return parameters_[index].tensor.mutable_grad(); }

  void hook(c_abi::Indices indices) {
    std::vector<bool> is_listed(parameters_.size());
    for (const size_t index : indices) {
      table_.hook(parameters_[index].tensor, this, reducer_, index);
      is_listed[index] = true;
    }
    for (size_t index = 0; index < parameters_.size(); ++index) {
      if (!is_listed[index]) table_.unhook(parameters_[index].tensor, this);
    }
  }

  void forms(c_abi::Indices indices, int32_t* forms) {
    for (const size_t index : indices) {
      const at::Tensor& grad = gradient(index);
      const Parameter& parameter = parameters_[index];
      const bool is_left_out = parameter.is_copy && !reduces_copies_ && !table_.was_written(parameter.tensor);
      *forms++ = !grad.defined() || is_left_out ? -1
                 : grad.is_sparse()             ? static_cast<int32_t>(grad.sparse_dim())
                                                : 0;
    }
  }

  /// Gives a parameter a dense gradient. Returns whether that still shares its memory with another tensor.
  bool make_lendable(size_t index, std::optional<Overlaps>& overlaps) {
    at::Tensor& grad = gradient(index);
    if (!grad.defined()) {
      grad = at::zeros_like(parameters_[index].tensor).to_dense();
    } else if (grad.is_sparse()) {
      grad = grad.to_dense();
    } else if (grad.is_conj() || grad.is_neg()) {
      grad = grad.clone();
    } else if (grad.storage().use_count() > 1) {
      if (!overlaps) overlaps.emplace(table_);
      // Otherwise it is part of the application's buffer, where it must stay, or of one that backward reads.
      if (!overlaps->needs_own_memory(parameters_[index].tensor)) return true;
      grad = grad.clone();
    }
    return false;
  }

  /// autograd::grad gives both sides of a sum the same tensor, which must not be summed in place twice.
  void copy_those_assigned_twice(c_abi::Indices indices) {
    const auto has_other_owner = [&](size_t index) { return gradient(index).use_count() > 1; };
    if (std::none_of(indices.begin(), indices.end(), has_other_owner)) return;
    std::unordered_map<const c10::TensorImpl*, int> owners;
    table_.for_each_parameter(
        [&](const at::Tensor& each) { ++owners[each.mutable_grad().unsafeGetTensorImpl()]; });
    // A master copy may share its original's gradient for good.
    for (const Parameter& each : parameters_) {
      if (each.is_copy) --owners[each.tensor.mutable_grad().unsafeGetTensorImpl()];
    }
    for (const size_t index : indices) {
      at::Tensor& grad = gradient(index);
      if (grad.defined() && owners[grad.unsafeGetTensorImpl()] > 1) grad = grad.clone();
    }
  }

  void lend(c_abi::Indices indices, bool in_pass, c_abi::Tensor* views, c_abi::Loan* result) {
    // An average can safely be repeated.
    if (!in_pass && options_.op != Op::kAverage) copy_those_assigned_twice(indices);
    const at::ScalarType narrow = options_.compression == Compression::kFloat16 ? at::kHalf : at::kBFloat16;
    auto loan = std::make_unique<Loan>();
    std::optional<Overlaps> overlaps;
    for (const size_t index : indices) {
      const bool is_in_use = make_lendable(index, overlaps) && in_pass;
      const at::Tensor& grad = gradient(index);
      parameters_[index].reduced = Identity(grad);
      // On a GPU, and for int8, the runtime's own kernels compress.
      const bool compresses = options_.compression != Compression::kNone &&
                              options_.compression != Compression::kInt8 && grad.is_floating_point() &&
                              grad.is_cpu();
      at::Tensor lent = grad;
      if (compresses || is_in_use) {
        lent =
            grad.detach().to(compresses ? narrow : grad.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
        loan->stand_ins.emplace_back(grad, lent);
      }
      *views++ = describe(loan->lent.emplace_back(std::move(lent)), /*is_reduced=*/true);
    }
    *result = loan.release();
  }

  void reduce_sparse(size_t index, int32_t sparse_dims, c_abi::Text name) {
    const at::Tensor& parameter = parameters_[index].tensor;
    const at::Tensor own =
        gradient(index).defined() ? gradient(index).detach() : no_entries(parameter, sparse_dims);
    const ReduceOptions how{
        .op = options_.op, .name = {name.begin(), name.end()}, .process_set = options_.process_set};
    set_reduced(index, start_sparse(session_, own.coalesce(), how).wait().coalesce());
  }

  void make_sparse(size_t index, int32_t sparse_dims) {
    set_reduced(index, gradient(index).detach().to_sparse(sparse_dims));
  }

  void set_reduced(size_t index, const at::Tensor& result) {
    gradient(index) = result;
    parameters_[index].reduced = Identity(result);
  }

  static at::Tensor no_entries(const at::Tensor& parameter, int64_t sparse_dims) {
    Shape values = parameter.sizes().slice(static_cast<size_t>(sparse_dims)).vec();
    values.insert(values.begin(), 0);
    return at::_sparse_coo_tensor_unsafe(at::empty({sparse_dims, 0}, parameter.options().dtype(at::kLong)),
                                         at::empty(values, parameter.options()), parameter.sizes(),
                                         parameter.options().layout(at::kSparse));
  }

  void set_aside(size_t index) { parameters_[index].aside = std::exchange(gradient(index), {}); }

  void put_back(size_t index) {
    const at::Tensor first = std::exchange(parameters_[index].aside, {});
    if (!first.defined()) return;
    if (gradient(index).defined()) first.detach().add_(gradient(index).detach());
    set_reduced(index, first);
  }

  static at::Tensor values_of(const at::Tensor& tensor) {
    return (tensor.is_sparse() ? tensor._values() : tensor).detach();
  }

  void scale(size_t index, double factor) {
    if (gradient(index).defined()) values_of(gradient(index)).mul_(factor);
  }

  void remember() {
    for (Parameter& parameter : parameters_) {
      const at::Tensor& grad = parameter.tensor.mutable_grad();
      parameter.remembered = Identity(grad);
      parameter.remembered_version = grad.defined() ? grad._version() : 0;
    }
  }

  void is_remembered(size_t index, bool* answer) {
    const at::Tensor& grad = gradient(index);
    const Parameter& parameter = parameters_[index];
    *answer =
        grad.defined() && parameter.remembered.is(grad) && parameter.remembered_version == grad._version();
  }

  /// A hash of a CPU gradient's first values. LibTorch clips through `data()`, which leaves the version
  /// alone.
  static size_t sample_of(const at::Tensor& grad) {
    if (!grad.is_cpu() || grad.layout() != at::kStrided || !grad.is_non_overlapping_and_dense()) return 0;
    const auto* bytes = static_cast<const char*>(grad.const_data_ptr());
    return std::hash<std::string_view>()({bytes, std::min<size_t>(grad.nbytes(), 256)});
  }

  void note(c_abi::Indices indices) {
    noted_.clear();
    for (const size_t index : indices) {
      const at::Tensor& grad = gradient(index);
      if (grad.defined()) noted_.push_back({index, Identity(grad), grad._version(), sample_of(grad)});
    }
  }

  void change(bool may_read, c_abi::Change* answer) {
    *answer = c_abi::Change::kCleared;
    Tensors written;
    for (const Noted& noted : noted_) {
      const at::Tensor& grad = gradient(noted.index);
      if (!grad.defined()) continue;
      if (noted.identity.is(grad) && noted.version == grad._version() && noted.sample == sample_of(grad)) {
        *answer = c_abi::Change::kNone;
      } else {
        written.push_back(values_of(grad));
      }
    }
    if (!written.empty() && (!may_read || any_nonzero(written))) *answer = c_abi::Change::kEdited;
  }

  void hyperparameters(uint64_t* hash) { *hash = hash_hyperparameters_(); }

  void is_final(size_t index, bool* answer) { *answer = table_.runs_last(parameters_[index].tensor); }

  void is_replaced(size_t index, bool* answer) {
    const Identity& reduced = parameters_[index].reduced;
    *answer = reduced.is_set() && !reduced.is(gradient(index));
  }

  void show(bool weights, c_abi::Tensor* views, c_abi::Loan* result) {
    Tensors shown;
    for (const Parameter& parameter : parameters_) {
      const at::Tensor& grad = parameter.tensor.mutable_grad();
      shown.push_back(weights          ? parameter.tensor
                      : grad.defined() ? resolved(values_of(grad))
                                       : at::empty({0}));
    }
    auto loan = std::make_unique<Loan>();
    loan->lent = weights ? fingerprints(shown) : for_checksum(shown);
    for (const at::Tensor& tensor : loan->lent) *views++ = describe(tensor, /*is_reduced=*/false);
    *result = loan.release();
  }

  /// A change of dtype leaves the version alone, and does not show in the size of a GPU's digest.
  int64_t weight_versions() const {
    int64_t sum = 0;
    for (const Parameter& parameter : parameters_) {
      const at::Tensor& weight = parameter.tensor;
      sum += weight._version() + (weight.is_cuda() ? static_cast<int64_t>(weight.scalar_type()) << 40 : 0);
    }
    return sum;
  }

  void weights_were_edited(bool* answer) {
    *answer = versions_after_step_ && *versions_after_step_ != weight_versions();
  }

  const SharedSession session_;
  HookTable& table_;
  bool reduces_copies_ = false;
  c_abi::Reducer* const reducer_;
  const DistributedOptions& options_;
  const std::function<uint64_t()> hash_hyperparameters_;
  std::vector<Parameter> parameters_;
  std::vector<Noted> noted_;
  std::optional<int64_t> versions_after_step_;
};

}  // namespace hvd::detail
