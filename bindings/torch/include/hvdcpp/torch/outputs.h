#pragma once

#include <vector>

#include "hvdcpp/torch/collectives.h"

/// The collectives that write their result into `out` and return it. As in LibTorch, `out` comes before the
/// input. It is never resized, so it must have the result's dtype and shape. They are not differentiable.
namespace hvd {

inline at::Tensor allreduce_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor,
                                const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call.blocking(), {out}, {tensor})
      .wait();
}

inline Pending<at::Tensor> allreduce_async_out(Runtime& runtime, const at::Tensor& out,
                                               const at::Tensor& tensor, const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call, {out}, {tensor});
}

inline TensorGroup grouped_allreduce_out(Runtime& runtime, const TensorGroup& out, const TensorGroup& tensors,
                                         const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_into<TensorGroup>(detail::torch_session(runtime), call.blocking(), out, tensors)
      .wait();
}

inline Pending<TensorGroup> grouped_allreduce_async_out(Runtime& runtime, const TensorGroup& out,
                                                        const TensorGroup& tensors,
                                                        const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllreduce, options);
  return detail::start_into<TensorGroup>(detail::torch_session(runtime), call, out, tensors);
}

/// Only the root's `out` is used. The others' may be undefined.
inline at::Tensor reduce_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor, int root,
                             const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReduce, root, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call.blocking(), {out}, {tensor})
      .wait();
}

inline Pending<at::Tensor> reduce_async_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor,
                                            int root, const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReduce, root, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call, {out}, {tensor});
}

inline at::Tensor broadcast_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor, int root,
                                const CallOptions& options = {}) {
  const auto call = detail::Call::broadcast(root, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call.blocking(), {out}, {tensor})
      .wait();
}

inline Pending<at::Tensor> broadcast_async_out(Runtime& runtime, const at::Tensor& out,
                                               const at::Tensor& tensor, int root,
                                               const CallOptions& options = {}) {
  const auto call = detail::Call::broadcast(root, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call, {out}, {tensor});
}

inline at::Tensor allgather_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor,
                                const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllgather, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call.blocking(), {out}, {tensor})
      .wait();
}

inline Pending<at::Tensor> allgather_async_out(Runtime& runtime, const at::Tensor& out,
                                               const at::Tensor& tensor, const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllgather, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call, {out}, {tensor});
}

inline TensorGroup grouped_allgather_out(Runtime& runtime, const TensorGroup& out, const TensorGroup& tensors,
                                         const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllgather, options);
  return detail::start_into<TensorGroup>(detail::torch_session(runtime), call.blocking(), out, tensors)
      .wait();
}

inline Pending<TensorGroup> grouped_allgather_async_out(Runtime& runtime, const TensorGroup& out,
                                                        const TensorGroup& tensors,
                                                        const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kAllgather, options);
  return detail::start_into<TensorGroup>(detail::torch_session(runtime), call, out, tensors);
}

/// Only the root's `out` is used. The others' may be undefined.
inline at::Tensor gather_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor, int root,
                             const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kGather, root, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call.blocking(), {out}, {tensor})
      .wait();
}

inline Pending<at::Tensor> gather_async_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor,
                                            int root, const CallOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kGather, root, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call, {out}, {tensor});
}

inline at::Tensor scatter_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor, int root,
                              const std::vector<int64_t>& splits = {}, const CallOptions& options = {}) {
  const auto call = detail::Call::scatter(root, splits, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call.blocking(), {out}, {tensor})
      .wait();
}

inline Pending<at::Tensor> scatter_async_out(Runtime& runtime, const at::Tensor& out,
                                             const at::Tensor& tensor, int root,
                                             const std::vector<int64_t>& splits = {},
                                             const CallOptions& options = {}) {
  const auto call = detail::Call::scatter(root, splits, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call, {out}, {tensor});
}

inline Received<at::Tensor> alltoall_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor,
                                         const std::vector<int64_t>& splits = {},
                                         const CallOptions& options = {}) {
  const auto call = detail::Call::alltoall(splits, options);
  return detail::start_into<Received<at::Tensor>>(detail::torch_session(runtime), call.blocking(), {out},
                                                  {tensor})
      .wait();
}

inline Pending<Received<at::Tensor>> alltoall_async_out(Runtime& runtime, const at::Tensor& out,
                                                        const at::Tensor& tensor,
                                                        const std::vector<int64_t>& splits = {},
                                                        const CallOptions& options = {}) {
  const auto call = detail::Call::alltoall(splits, options);
  return detail::start_into<Received<at::Tensor>>(detail::torch_session(runtime), call, {out}, {tensor});
}

inline at::Tensor reducescatter_out(Runtime& runtime, const at::Tensor& out, const at::Tensor& tensor,
                                    const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReducescatter, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call.blocking(), {out}, {tensor})
      .wait();
}

inline Pending<at::Tensor> reducescatter_async_out(Runtime& runtime, const at::Tensor& out,
                                                   const at::Tensor& tensor,
                                                   const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReducescatter, options);
  return detail::start_into<at::Tensor>(detail::torch_session(runtime), call, {out}, {tensor});
}

inline TensorGroup grouped_reducescatter_out(Runtime& runtime, const TensorGroup& out,
                                             const TensorGroup& tensors, const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReducescatter, options);
  return detail::start_into<TensorGroup>(detail::torch_session(runtime), call.blocking(), out, tensors)
      .wait();
}

inline Pending<TensorGroup> grouped_reducescatter_async_out(Runtime& runtime, const TensorGroup& out,
                                                            const TensorGroup& tensors,
                                                            const ReduceOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReducescatter, options);
  return detail::start_into<TensorGroup>(detail::torch_session(runtime), call, out, tensors);
}

}  // namespace hvd
