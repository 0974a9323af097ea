#pragma once

#include "hvdcpp/torch/detail/requests.h"

/// The sends and receives of Runtime, on tensors of LibTorch. They are not differentiable.
namespace hvd {

inline void send(Runtime& runtime, const at::Tensor& tensor, int destination,
                 const MessageOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kSend, destination, options);
  detail::start_send(detail::torch_session(runtime), call.blocking(), tensor).wait();
}

inline Pending<> send_async(Runtime& runtime, const at::Tensor& tensor, int destination,
                            const MessageOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kSend, destination, options);
  return detail::start_send(detail::torch_session(runtime), call, tensor);
}

/// Overwrites `tensor`, and returns the sender's rank.
inline int recv(Runtime& runtime, const at::Tensor& tensor, int source = kAnySource,
                const MessageOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReceive, source, options);
  return detail::start_receive(detail::torch_session(runtime), call.blocking(), tensor).wait();
}

inline Pending<int> recv_async(Runtime& runtime, const at::Tensor& tensor, int source = kAnySource,
                               const MessageOptions& options = {}) {
  const detail::Call call(c_abi::Kind::kReceive, source, options);
  return detail::start_receive(detail::torch_session(runtime), call, tensor);
}

}  // namespace hvd
