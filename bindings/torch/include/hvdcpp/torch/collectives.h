#pragma once

#include <vector>

#include "hvdcpp/torch/detail/differentiable.h"

/// The collectives of Runtime, on CPU and CUDA tensors of LibTorch, in any layout.
///
/// A blocking form returns a new tensor and is differentiable. One that ends in `_` overwrites its input and
/// returns it. An `_async` form keeps its tensors alive; leave them untouched until `wait` returns.
namespace hvd {

// NOLINTBEGIN(readability-identifier-naming): the trailing underscore is LibTorch's mark for "in place".

inline at::Tensor allreduce(Runtime& runtime, const at::Tensor& tensor, const ReduceOptions& options = {}) {
  return detail::allreduce(detail::torch_session(runtime), {tensor}, options)[0];
}

inline at::Tensor allreduce_(Runtime& runtime, const at::Tensor& tensor, const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_in_place<at::Tensor>(detail::torch_session(runtime), call.blocking(), {tensor}).wait();
}

inline Pending<at::Tensor> allreduce_async(Runtime& runtime, const at::Tensor& tensor,
                                           const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_into_new<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

inline Pending<at::Tensor> allreduce_async_(Runtime& runtime, const at::Tensor& tensor,
                                            const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_in_place<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

using TensorGroup = std::vector<at::Tensor>;

inline TensorGroup grouped_allreduce(Runtime& runtime, const TensorGroup& tensors,
                                     const ReduceOptions& options = {}) {
  return detail::allreduce(detail::torch_session(runtime), tensors, options);
}

inline TensorGroup grouped_allreduce_(Runtime& runtime, const TensorGroup& tensors,
                                      const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_in_place<TensorGroup>(detail::torch_session(runtime), call.blocking(), tensors).wait();
}

inline Pending<TensorGroup> grouped_allreduce_async(Runtime& runtime, const TensorGroup& tensors,
                                                    const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_into_new<TensorGroup>(detail::torch_session(runtime), call, tensors);
}

inline Pending<TensorGroup> grouped_allreduce_async_(Runtime& runtime, const TensorGroup& tensors,
                                                     const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_in_place<TensorGroup>(detail::torch_session(runtime), call, tensors);
}

/// The average or the sum of a sparse COO tensor: all members' entries, uncoalesced. Not differentiable.
inline at::Tensor sparse_allreduce(Runtime& runtime, const at::Tensor& tensor,
                                   const ReduceOptions& options = {}) {
  return detail::start_sparse(detail::torch_session(runtime), tensor, options).wait();
}

inline Pending<at::Tensor> sparse_allreduce_async(Runtime& runtime, const at::Tensor& tensor,
                                                  const ReduceOptions& options = {}) {
  return detail::start_sparse(detail::torch_session(runtime), tensor, options);
}

/// Only the root gets the result. The others get an undefined tensor or, in place, their own. It has no
/// gradient.
inline at::Tensor reduce(Runtime& runtime, const at::Tensor& tensor, int root,
                         const ReduceOptions& options = {}) {
  return detail::reduce(detail::torch_session(runtime), tensor, root, options);
}

inline at::Tensor reduce_(Runtime& runtime, const at::Tensor& tensor, int root,
                          const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReduce, root, options);
  return detail::start_in_place<at::Tensor>(detail::torch_session(runtime), call.blocking(), {tensor}).wait();
}

inline Pending<at::Tensor> reduce_async(Runtime& runtime, const at::Tensor& tensor, int root,
                                        const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReduce, root, options);
  return detail::start_into_new<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

inline Pending<at::Tensor> reduce_async_(Runtime& runtime, const at::Tensor& tensor, int root,
                                         const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReduce, root, options);
  return detail::start_in_place<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

inline at::Tensor broadcast(Runtime& runtime, const at::Tensor& tensor, int root,
                            const CallOptions& options = {}) {
  return detail::broadcast(detail::torch_session(runtime), tensor, root, options);
}

inline at::Tensor broadcast_(Runtime& runtime, const at::Tensor& tensor, int root,
                             const CallOptions& options = {}) {
  const auto call = detail::Call::broadcast(root, options);
  return detail::start_in_place<at::Tensor>(detail::torch_session(runtime), call.blocking(), {tensor}).wait();
}

inline Pending<at::Tensor> broadcast_async(Runtime& runtime, const at::Tensor& tensor, int root,
                                           const CallOptions& options = {}) {
  const auto call = detail::Call::broadcast(root, options);
  return detail::start_into_new<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

inline Pending<at::Tensor> broadcast_async_(Runtime& runtime, const at::Tensor& tensor, int root,
                                            const CallOptions& options = {}) {
  const auto call = detail::Call::broadcast(root, options);
  return detail::start_in_place<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

// NOLINTEND(readability-identifier-naming)

inline at::Tensor allgather(Runtime& runtime, const at::Tensor& tensor, const CallOptions& options = {}) {
  return detail::allgather(detail::torch_session(runtime), {tensor}, options)[0];
}

inline Pending<at::Tensor> allgather_async(Runtime& runtime, const at::Tensor& tensor,
                                           const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllgather, options);
  return detail::start_resizing<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

inline TensorGroup grouped_allgather(Runtime& runtime, const TensorGroup& tensors,
                                     const CallOptions& options = {}) {
  return detail::allgather(detail::torch_session(runtime), tensors, options);
}

inline Pending<TensorGroup> grouped_allgather_async(Runtime& runtime, const TensorGroup& tensors,
                                                    const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllgather, options);
  return detail::start_resizing<TensorGroup>(detail::torch_session(runtime), call, tensors);
}

inline at::Tensor gather(Runtime& runtime, const at::Tensor& tensor, int root,
                         const CallOptions& options = {}) {
  return detail::gather(detail::torch_session(runtime), tensor, root, options);
}

inline Pending<at::Tensor> gather_async(Runtime& runtime, const at::Tensor& tensor, int root,
                                        const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kGather, root, options);
  return detail::start_resizing<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

inline at::Tensor scatter(Runtime& runtime, const at::Tensor& tensor, int root,
                          const std::vector<int64_t>& splits = {}, const CallOptions& options = {}) {
  return detail::scatter(detail::torch_session(runtime), tensor, root, splits, options);
}

inline Pending<at::Tensor> scatter_async(Runtime& runtime, const at::Tensor& tensor, int root,
                                         const std::vector<int64_t>& splits = {},
                                         const CallOptions& options = {}) {
  const auto call = detail::Call::scatter(root, splits, options);
  return detail::start_resizing<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

inline Received<at::Tensor> alltoall(Runtime& runtime, const at::Tensor& tensor,
                                     const std::vector<int64_t>& splits = {},
                                     const CallOptions& options = {}) {
  return detail::alltoall(detail::torch_session(runtime), tensor, splits, options);
}

inline Pending<Received<at::Tensor>> alltoall_async(Runtime& runtime, const at::Tensor& tensor,
                                                    const std::vector<int64_t>& splits = {},
                                                    const CallOptions& options = {}) {
  return detail::start_alltoall(detail::torch_session(runtime), detail::Call::alltoall(splits, options),
                                tensor);
}

inline at::Tensor reducescatter(Runtime& runtime, const at::Tensor& tensor,
                                const ReduceOptions& options = {}) {
  return detail::reducescatter(detail::torch_session(runtime), {tensor}, options)[0];
}

inline Pending<at::Tensor> reducescatter_async(Runtime& runtime, const at::Tensor& tensor,
                                               const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReducescatter, options);
  return detail::start_resizing<at::Tensor>(detail::torch_session(runtime), call, {tensor});
}

inline TensorGroup grouped_reducescatter(Runtime& runtime, const TensorGroup& tensors,
                                         const ReduceOptions& options = {}) {
  return detail::reducescatter(detail::torch_session(runtime), tensors, options);
}

inline Pending<TensorGroup> grouped_reducescatter_async(Runtime& runtime, const TensorGroup& tensors,
                                                        const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReducescatter, options);
  return detail::start_resizing<TensorGroup>(detail::torch_session(runtime), call, tensors);
}

}  // namespace hvd
