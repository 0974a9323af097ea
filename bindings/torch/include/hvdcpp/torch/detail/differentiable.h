#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include "hvdcpp/torch/detail/requests.h"

/// The blocking collectives, with the gradients that they have in Python. A backward matches by its
/// order or, if a rank could easily leave it out, by a name of its own.
namespace hvd::detail {

using TensorMap = std::function<Tensors(const Tensors&)>;

struct CollectiveFunction : torch::autograd::Function<CollectiveFunction> {
  struct Rule : torch::CustomClassHolder {
    explicit Rule(TensorMap backward) : apply(std::move(backward)) {}
    TensorMap apply;
  };

  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                         const TensorMap& collective, const TensorMap& gradient) {
    context->saved_data["rule"] = c10::IValue::make_capsule(c10::make_intrusive<Rule>(gradient));
    return collective(inputs.vec());
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    Tensors results = static_cast<Rule&>(*context->saved_data["rule"].toCapsule()).apply(gradients);
    results.resize(results.size() + 2);  // For forward's other two arguments.
    return results;
  }
};

inline Tensors differentiable(const Tensors& inputs, const TensorMap& forward, const TensorMap& backward) {
  for (const at::Tensor& input : inputs) check_is_plain(input);
  return needs_gradient(inputs) ? CollectiveFunction::apply(at::TensorList(inputs), forward, backward)
                                : forward(inputs);
}

inline Tensors allreduce(const SharedSession& session, const Tensors& tensors, const ReduceOptions& options) {
  return differentiable(
      tensors,
      [&](const Tensors& inputs) {
        return start_into_new<Tensors>(session, Call(c_abi::Kind::kAllreduce, options).blocking(), inputs)
            .wait();
      },
      [session, options](const Tensors& gradients) {
        ReduceOptions unnamed = options;
        unnamed.name.clear();
        return allreduce(session, gradients, unnamed);
      });
}

inline at::Tensor reduce(const SharedSession& session, const at::Tensor& tensor, int root,
                         const ReduceOptions& options) {
  const Call call = Call(c_abi::Kind::kReduce, root, options).blocking();
  const auto forward = [&](const Tensors& inputs) {
    return start_into_new<Tensors>(session, call, inputs).wait();
  };
  if (session->placement().rank != root) return forward({tensor})[0];
  return differentiable({tensor}, forward, [](const Tensors& /*gradients*/) -> Tensors {
    throw UnsupportedError(
        "reduce() has no gradient, since only the root has a result. Use allreduce(), and run backward() on "
        "every rank.");
  })[0];
}

inline at::Tensor broadcast(const SharedSession& session, const at::Tensor& tensor, int root,
                            const CallOptions& options) {
  return differentiable(
      {tensor},
      [&](const Tensors& inputs) {
        return start_into_new<Tensors>(session, Call::broadcast(root, options).blocking(), inputs).wait();
      },
      [session, root, set = options.process_set](const Tensors& gradients) {
        const at::Tensor average = allreduce(session, gradients, {.process_set = set})[0];
        return Tensors{session->placement().rank == root ? average : at::zeros_like(average)};
      })[0];
}

inline Shape rows_of(const Tensors& tensors) {
  Shape rows;
  for (const at::Tensor& tensor : tensors) rows.push_back(tensor.dim() > 0 ? tensor.size(0) : 1);
  return rows;
}

inline std::vector<Shape> shapes_of(const Tensors& tensors) {
  std::vector<Shape> shapes;
  for (const at::Tensor& tensor : tensors) shapes.push_back(tensor.sizes().vec());
  return shapes;
}

/// The gradient of a tensor with this many rows, of which only the first ones were sent.
inline at::Tensor padded(const at::Tensor& gradient, int64_t rows) {
  Shape unsent = gradient.sizes().vec();
  unsent[0] = rows - unsent[0];
  return unsent[0] == 0 ? gradient : at::cat({gradient, gradient.new_zeros(unsent)});
}

inline Tensors allgather(const SharedSession& session, const Tensors& tensors, const CallOptions& options) {
  return differentiable(
      tensors,
      [&](const Tensors& inputs) {
        return start_resizing<Tensors>(session, Call(c_abi::Kind::kAllgather, options).blocking(), inputs)
            .wait();
      },
      [session, rows = rows_of(tensors), shapes = shapes_of(tensors),
       set = options.process_set](const Tensors& gradients) {
        const at::Tensor all_rows =
            allgather(session, {at::tensor(rows).unsqueeze(0)}, {.process_set = set})[0];
        const at::Tensor starts = all_rows.narrow(0, 0, session->rank_in(set)).sum(0);
        Tensors averages = allreduce(session, gradients, {.process_set = set});
        for (size_t i = 0; i < averages.size(); ++i) {
          averages[i] = averages[i].narrow(0, starts.data_ptr<int64_t>()[i], rows[i]).reshape(shapes[i]);
        }
        return averages;
      });
}

inline at::Tensor scatter(const SharedSession& session, const at::Tensor& tensor, int root,
                          const Shape& splits, const CallOptions& options);

inline at::Tensor gather(const SharedSession& session, const at::Tensor& tensor, int root,
                         const CallOptions& options) {
  check_is_plain(tensor);
  return differentiable(
      {tensor},
      [&](const Tensors& inputs) {
        return start_resizing<Tensors>(session, Call(c_abi::Kind::kGather, root, options).blocking(), inputs)
            .wait();
      },
      [session, root, rows = rows_of({tensor}), shape = tensor.sizes().vec(),
       backward = CallOptions{"gradient of gather", options.process_set}](const Tensors& gradients) {
        const at::Tensor counts = gather(session, at::tensor(rows), root, backward);
        const Shape splits(counts.data_ptr<int64_t>(), counts.data_ptr<int64_t>() + counts.numel());
        return Tensors{scatter(session, gradients[0], root, splits, backward).reshape(shape)};
      })[0];
}

inline at::Tensor scatter(const SharedSession& session, const at::Tensor& tensor, int root,
                          const Shape& splits, const CallOptions& options) {
  check_is_plain(tensor);
  return differentiable(
      {tensor},
      [&](const Tensors& inputs) {
        return start_resizing<Tensors>(session, Call::scatter(root, splits, options).blocking(), inputs)
            .wait();
      },
      [session, root, rows = rows_of({tensor})[0],
       backward = CallOptions{"gradient of scatter", options.process_set}](const Tensors& gradients) {
        return Tensors{padded(gather(session, gradients[0], root, backward), rows)};
      })[0];
}

inline Tensors reducescatter(const SharedSession& session, const Tensors& tensors,
                             const ReduceOptions& options) {
  const int terms = options.op == Op::kSum ? session->size_in(options.process_set) : 1;
  const double factor = options.prescale * options.postscale * terms;
  return differentiable(
      tensors,
      [&](const Tensors& inputs) {
        const Call call(c_abi::Kind::kReducescatter, options);
        return start_resizing<Tensors>(session, call.blocking(), inputs).wait();
      },
      [session, factor, set = options.process_set](const Tensors& gradients) {
        Tensors scaled;
        for (const at::Tensor& gradient : gradients) scaled.push_back(gradient.mul(factor));
        return allgather(session, scaled, {.process_set = set});
      });
}

inline Received<at::Tensor> alltoall(const SharedSession& session, const at::Tensor& tensor,
                                     const Shape& splits, const CallOptions& options) {
  const auto received_splits = std::make_shared<Shape>();
  const Tensors outputs = differentiable(
      {tensor},
      [&](const Tensors& inputs) {
        auto received = start_alltoall(session, Call::alltoall(splits, options).blocking(), inputs[0]).wait();
        *received_splits = std::move(received.splits);
        return Tensors{received.tensor};
      },
      [session, received_splits, rows = rows_of({tensor})[0],
       set = options.process_set](const Tensors& gradients) {
        return Tensors{
            padded(alltoall(session, gradients[0], *received_splits, {.process_set = set}).tensor, rows)};
      });
  return {outputs[0], *received_splits};
}

}  // namespace hvd::detail
