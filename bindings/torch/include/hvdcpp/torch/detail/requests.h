#pragma once

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_like.h>

#include "hvdcpp/torch/detail/holds.h"

/// Submits collectives on LibTorch's tensors. Each handle keeps its tensors alive, and its `Result` is one
/// tensor or a list of them.
namespace hvd::detail {

template <class Result>
Result as(Tensors tensors) {
  if constexpr (std::is_same_v<Result, Tensors>) {
    return tensors;
  } else {
    return std::move(tensors.at(0));
  }
}

inline bool needs_gradient(const Tensors& inputs) {
  return at::GradMode::is_enabled() &&
         std::any_of(inputs.begin(), inputs.end(), std::mem_fn(&at::Tensor::requires_grad));
}

inline Operation submit(const SharedSession& session, const Call& call, const Tensors& inputs,
                        const Tensors& outputs = {}) {
  const c_abi::Kind kind = call.collective.kind;
  const bool reduces =
      kind == c_abi::Kind::kAllreduce || kind == c_abi::Kind::kReduce || kind == c_abi::Kind::kReducescatter;
  return {session, call, describe(inputs, reduces), describe(outputs, reduces)};
}

/// The caller's tensors that a call overwrites.
class Targets {
 public:
  Targets(const Call& call, const Tensors& tensors)
      : tensors_(tensors), written_(resolved(tensors)), holds_(call, written_) {}

  /// What the runtime is to write to.
  const Tensors& written() const { return written_; }

  /// After the wait. Returns the caller's tensors.
  const Tensors& finish(const Operation& done, bool has_result = true) const {
    holds_.check(done, /*is_in_place=*/has_result);
    for (size_t i = 0; has_result && i < tensors_.size(); ++i) {
      if (!written_[i].is_same(tensors_[i])) {
        tensors_[i].detach().copy_(written_[i]);
      } else if (!tensors_[i].is_inference()) {
        // Autograd does not see a write through a pointer.
        tensors_[i].unsafeGetTensorImpl()->bump_version();
      }
    }
    return tensors_;
  }

 private:
  Tensors tensors_;
  Tensors written_;
  Holds holds_;
};

/// An all-reduce, a reduce or a broadcast that overwrites its tensors.
template <class Result>
Pending<Result> start_in_place(const SharedSession& session, const Call& call, const Tensors& tensors) {
  const Targets targets(call, tensors);
  return {submit(session, call, targets.written()),
          [targets, has_result = call.writes_on(session->placement().rank)](Operation& done) {
            return as<Result>(targets.finish(done, has_result));
          }};
}

/// Any collective, into the caller's `outputs`.
template <class Result>
Pending<Result> start_into(const SharedSession& session, const Call& call, const Tensors& outputs,
                           const Tensors& tensors) {
  if (outputs.size() != tensors.size()) {
    throw InvalidArgumentError("the numbers of inputs and outputs differ. Pass one output for each input.");
  }
  const Tensors inputs = resolved(tensors);
  if (call.collective.is_awaited_at_once && needs_gradient(tensors)) {
    throw InvalidArgumentError(
        "an _out form has no gradient, but its input requires one. Use the form that returns a new tensor, "
        "or "
        "pass tensor.detach().");
  }
  const Targets targets(call, call.writes_on(session->placement().rank) ? outputs : Tensors());
  for (size_t i = 0; i < targets.written().size(); ++i) {
    // The runtime cannot tell: it sees every 8-bit float as a byte.
    if (outputs[i].scalar_type() == inputs[i].scalar_type()) continue;
    throw InvalidArgumentError(c10::str("an output is of ", outputs[i].scalar_type(), ", and its input of ",
                                        inputs[i].scalar_type(), ". Give both the same dtype."));
  }
  Holds holds(call, inputs);
  return {submit(session, call, inputs, targets.written()),
          [inputs, outputs, targets, holds = std::move(holds)](Operation& done) -> Result {
            holds.check(done, /*is_in_place=*/false);
            targets.finish(done);
            if constexpr (std::is_same_v<Result, Received<at::Tensor>>) {
              return {outputs[0], done.received_splits()};
            } else {
              return as<Result>(outputs);
            }
          }};
}

/// An all-reduce, a reduce or a broadcast into new tensors. They are undefined on a rank that gets no result.
template <class Result>
Pending<Result> start_into_new(const SharedSession& session, Call call, const Tensors& tensors) {
  const Tensors inputs = resolved(tensors);
  Tensors outputs;
  outputs.reserve(inputs.size());
  const bool has_result = call.writes_on(session->placement().rank);
  try {
    for (const at::Tensor& input : inputs)
      outputs.push_back(has_result ? at::empty_like(input) : at::Tensor());
  } catch (const c10::OutOfMemoryError&) {
    call.lacks_memory = true;
    outputs.clear();
  }
  Holds holds(call, inputs);
  return {submit(session, call, inputs, has_result ? outputs : Tensors()),
          [inputs, outputs, holds = std::move(holds)](Operation& done) {
            holds.check(done, /*is_in_place=*/false);
            return as<Result>(outputs);
          }};
}

/// An allgather, a gather, a scatter or a reducescatter.
template <class Result>
Pending<Result> start_resizing(const SharedSession& session, const Call& call, const Tensors& tensors) {
  const Tensors inputs = resolved(tensors);
  Holds holds(call, inputs);
  return {submit(session, call, inputs), [inputs, holds = std::move(holds)](Operation& done) {
            holds.check(done, /*is_in_place=*/false);
            Tensors results;
            results.reserve(inputs.size());
            for (size_t i = 0; i < inputs.size(); ++i)
              results.push_back(adopt(done.take_result(i), inputs[i]));
            return as<Result>(std::move(results));
          }};
}

inline Pending<Received<at::Tensor>> start_alltoall(const SharedSession& session, const Call& call,
                                                    const at::Tensor& tensor) {
  const at::Tensor input = resolved(tensor);
  Holds holds(call, {input});
  return {submit(session, call, {input}), [input, holds = std::move(holds)](Operation& done) {
            holds.check(done, /*is_in_place=*/false);
            return Received<at::Tensor>{adopt(done.take_result(0), input), done.received_splits()};
          }};
}

inline Pending<> start_send(const SharedSession& session, const Call& call, const at::Tensor& tensor) {
  const at::Tensor input = resolved(tensor);
  Holds holds(call, {input});
  return {submit(session, call, {input}),
          [input, holds = std::move(holds)](Operation& done) { holds.check(done, /*is_in_place=*/false); }};
}

inline Pending<int> start_receive(const SharedSession& session, const Call& call, const at::Tensor& tensor) {
  const Targets targets(call, {tensor});
  return {submit(session, call, targets.written()), [targets](Operation& done) {
            targets.finish(done);
            return done.sender();
          }};
}

inline at::Tensor sparse_of(const at::Tensor& indices, const at::Tensor& values, at::IntArrayRef shape) {
  return at::_sparse_coo_tensor_unsafe(indices, values, shape, values.options().layout(at::kSparse));
}

/// Exact, and cut toward zero. Quotients and remainders are summed apart, so that no sum overflows.
inline at::Tensor average_of_integers(const at::Tensor& indices, const at::Tensor& values,
                                      at::IntArrayRef shape, int members) {
  const at::Tensor wide = values.to(at::kLong);
  const at::Tensor quotients = sparse_of(indices, wide.div(members, "floor"), shape).coalesce();
  const at::Tensor remainders = sparse_of(indices, wide.remainder(members), shape).coalesce().values();
  const at::Tensor floor = quotients.values().add(remainders.div(members, "floor"));
  const at::Tensor is_below = floor.lt(0).logical_and(remainders.remainder(members).ne(0));
  return sparse_of(quotients.indices(), floor.add(is_below).to(values.scalar_type()), shape);
}

/// A sparse tensor travels as an allgather of its indices and values.
inline Pending<at::Tensor> start_sparse(const SharedSession& session, const at::Tensor& tensor,
                                        const ReduceOptions& options) {
  if (!tensor.defined() || !tensor.is_sparse()) {
    throw InvalidArgumentError("sparse_allreduce takes a sparse COO tensor. Use allreduce for a dense one.");
  }
  if ((options.op != Op::kAverage && options.op != Op::kSum) || options.prescale != 1 ||
      options.postscale != 1) {
    throw InvalidArgumentError(
        "a sparse tensor can be reduced only by kAverage or kSum, with no scale factors.");
  }
  Shape no_rows = tensor.sizes().vec();
  no_rows.insert(no_rows.begin(), 0);
  // The third tensor has the ranks' shapes compared, so that no index is out of range.
  const Tensors parts = {tensor._indices().t(), resolved(tensor._values()),
                         tensor._values().new_empty(no_rows)};
  const CallOptions where{options.name, options.process_set};
  Call call(c_abi::Kind::kAllgather, where);
  call.collective.tolerates_join = true;
  const int divisor = options.op == Op::kAverage ? session->size_in(options.process_set) : 1;
  Holds holds(call, parts);
  return {submit(session, call, parts), [parts, divisor, holds = std::move(holds)](Operation& done) {
            holds.check(done, /*is_in_place=*/false);
            const at::Tensor indices = adopt(done.take_result(0), parts[0]).t().contiguous();
            const at::Tensor values = adopt(done.take_result(1), parts[1]);
            const at::IntArrayRef shape = parts[2].sizes().slice(1);
            if (divisor == 1) return sparse_of(indices, values, shape);
            if (values.is_floating_point() || values.is_complex()) {
              return sparse_of(indices, values.div(divisor), shape);
            }
            return average_of_integers(indices, values, shape, divisor);
          }};
}

}  // namespace hvd::detail
