#pragma once

#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "hvdcpp/detail/abi.h"
#include "hvdcpp/errors.h"
#include "hvdcpp/tensor.h"

/// Carries arguments and exceptions across the library's boundary.
namespace hvd::detail {

template <auto Free>
struct FreeWith {
  void operator()(auto* object) const { Free(object); }
};

template <class Range>
auto list_of(const Range& range) {
  return c_abi::List<typename Range::value_type>{range.data(), range.size()};
}

template <class Void>
c_abi::Tensor describe(const BasicTensorView<Void>& view) {
  return {const_cast<void*>(view.data()), view.dtype(), view.device(), list_of(view.shape()),
          list_of(view.strides())};
}

template <class Void>
std::vector<c_abi::Tensor> describe(const std::vector<BasicTensorView<Void>>& views) {
  std::vector<c_abi::Tensor> tensors;
  tensors.reserve(views.size());
  for (const auto& view : views) tensors.push_back(describe(view));
  return tensors;
}

/// Runs the body of a callback. `check` throws again what it threw.
template <class Body>
c_abi::Thrown catching(const Body& body) noexcept try {
  body();
  return nullptr;
} catch (...) {
  return std::make_unique<std::exception_ptr>(std::current_exception()).release();
}

inline void check(c_abi::Failure* outcome) {
  if (outcome == nullptr) return;
  const std::unique_ptr<c_abi::Failure, FreeWith<c_abi::hvdcpp_free_failure>> failure(outcome);
  if (failure->thrown != nullptr) {
    const std::unique_ptr<std::exception_ptr> thrown(static_cast<std::exception_ptr*>(failure->thrown));
    std::rethrow_exception(*thrown);
  }
  const std::string message = failure->message;
  switch (failure->code) {
    case c_abi::Code::kInvalidArgument: throw InvalidArgumentError(message, failure->peer);
    case c_abi::Code::kUnsupported: throw UnsupportedError(message, failure->peer);
    case c_abi::Code::kMismatch: throw MismatchError(message, failure->peer);
    case c_abi::Code::kPeerLost: throw PeerLostError(message, failure->peer);
    case c_abi::Code::kNotRunning: throw NotRunningError(message, failure->peer);
    case c_abi::Code::kDeadlock: throw DeadlockError(message, failure->peer);
    case c_abi::Code::kStall: throw StallError(message, failure->peer);
    case c_abi::Code::kTimeout: throw TimeoutError(message, failure->peer);
    case c_abi::Code::kOutOfMemory: throw OutOfMemoryError(message, failure->peer);
    case c_abi::Code::kSystem: throw SystemError(message, failure->peer);
  }
  throw Error(message, failure->peer);  // From a newer library.
}

/// For destructors. What breaks the job is thrown again by the next call.
inline void ignore(c_abi::Failure* outcome) noexcept {
  if (outcome == nullptr) return;
  delete static_cast<std::exception_ptr*>(outcome->thrown);
  c_abi::hvdcpp_free_failure(outcome);
}

}  // namespace hvd::detail
