#pragma once

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/runtime.h"
#include "core/training/optimizer_registry.h"
#include "hvdcpp/detail/abi.h"

struct hvd::c_abi::Runtime {
  core::Check interrupt;
  std::unique_ptr<core::Runtime> inner;
  std::shared_ptr<core::OptimizerRegistry> optimizers;
  /// Whether an operation's warning has been logged. A loop would repeat it in every step.
  std::atomic<bool> has_warned = false;
};

/// The library's side of hvdcpp/detail/abi.h.
namespace hvd::api {

using core::ErrorCode;
using core::fail;

/// Takes a callback's exception up through the library's own frames.
struct CallbackFailed {
  c_abi::Thrown thrown;
};
struct Interrupted : CallbackFailed {};

inline void pass_on(c_abi::Thrown thrown) {
  if (thrown != nullptr) throw CallbackFailed{thrown};
}

/// The deleter of a block from the application's allocator.
struct FreeBlock {
  c_abi::Block block;

  void operator()(void* /*data*/) const { block.free(block.owner); }
};

/// Describes the exception in flight. After an interrupt it ends `runtime`, which may be null: what is still
/// pending would write to memory that the caller is about to free.
c_abi::Failure* current_failure(c_abi::Runtime* runtime) noexcept;

/// A struct from headers of any version. Fields that they did not have keep their defaults.
template <class Struct>
Struct read_struct(const Struct* given) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (given->size > sizeof(Struct) && std::any_of(bytes + sizeof(Struct), bytes + given->size,
                                                  [](unsigned char byte) { return byte != 0; })) {
    fail(ErrorCode::kUnsupported, "this program uses a feature that libhvdcpp ", HVDCPP_VERSION,
         " does not have. Run it with the library that it was built with, or a newer one.");
  }
  Struct known;
  std::memcpy(static_cast<void*>(&known), given, std::min(given->size, sizeof(Struct)));
  return known;
}

inline std::string to_string(c_abi::Text text) { return {text.begin(), text.end()}; }

/// These throw for what cannot be right.
core::ReduceOp to_core(Op op);
core::Kind to_core(c_abi::Kind kind);
core::Compression to_core(Compression compression);
core::Tensor to_core(const c_abi::Tensor& tensor);
std::vector<core::Tensor> to_core(c_abi::List<c_abi::Tensor> tensors);
std::vector<core::Term> to_core(c_abi::List<c_abi::Term> terms);

/// A time limit in seconds. One that is too long to count is cut to some decades.
core::Duration to_limit(double seconds, const char* call);

/// The environment's options, with the application's settings and callbacks in their place.
core::Options options_for(const c_abi::Start& start, const core::Launch& launch);

}  // namespace hvd::api
