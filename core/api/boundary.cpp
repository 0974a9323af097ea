#include "core/api/boundary.h"

namespace hvd::api {
namespace {

static_assert(static_cast<size_t>(DType::kComplex128) + 1 == ops::kDTypes.size());
static_assert(static_cast<int>(DType::kFloat16) == static_cast<int>(core::DType::kFloat16));
static_assert(static_cast<int>(Op::kBitXor) == static_cast<int>(core::ReduceOp::kBitXor));
static_assert(kAnySource == core::kAnySource);
static_assert(static_cast<int>(Compression::kInt8) == static_cast<int>(core::Compression::kInt8));

struct OwnedFailure : c_abi::Failure {
  OwnedFailure(c_abi::Code code, std::string what, int peer = -1)
      : Failure{code, peer}, text(std::move(what)) {
    message = text.c_str();
  }
  explicit OwnedFailure(c_abi::Thrown thrown) : Failure{.thrown = thrown} {}

  std::string text;
};

c_abi::Failure out_of_memory{.message = "the runtime ran out of memory."};

c_abi::Code code_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument: return c_abi::Code::kInvalidArgument;
    case ErrorCode::kUnsupported: return c_abi::Code::kUnsupported;
    case ErrorCode::kMismatch: return c_abi::Code::kMismatch;
    case ErrorCode::kPeerLost: return c_abi::Code::kPeerLost;
    case ErrorCode::kNotRunning: return c_abi::Code::kNotRunning;
    case ErrorCode::kDeadlock: return c_abi::Code::kDeadlock;
    case ErrorCode::kTimeout: return c_abi::Code::kTimeout;
    case ErrorCode::kOutOfMemory: return c_abi::Code::kOutOfMemory;
    case ErrorCode::kStall: return c_abi::Code::kStall;
    case ErrorCode::kSystem: break;
  }
  return c_abi::Code::kSystem;
}

template <class Internal, class Public>
Internal renumbered(Public value, Public highest, const char* what) {
  if (value >= Public{} && value <= highest) return static_cast<Internal>(value);
  fail(ErrorCode::kInvalidArgument, static_cast<int>(value), " is no ", what,
       ". Use one of its enumerators.");
}

/// False too if the bytes could not be counted.
bool is_possible(const core::Tensor& tensor) {
  auto bytes = static_cast<int64_t>(size_of(tensor.dtype));
  return std::ranges::all_of(
      tensor.shape, [&](int64_t size) { return size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes); });
}

}  // namespace

c_abi::Failure* current_failure(c_abi::Runtime* runtime) noexcept try {
  try {
    throw;
  } catch (const Interrupted& interrupted) {
    if (runtime != nullptr) c_abi::hvdcpp_shutdown(runtime);
    return new OwnedFailure(interrupted.thrown);
  } catch (const CallbackFailed& failed) {
    return new OwnedFailure(failed.thrown);
  } catch (const core::Error& error) {
    return new OwnedFailure(code_of(error.code()), error.what(), error.peer());
  } catch (const std::bad_alloc&) {
    return &out_of_memory;
  } catch (const std::exception& error) {
    return new OwnedFailure(c_abi::Code::kSystem, error.what());
  }
} catch (...) {
  return &out_of_memory;
}

core::ReduceOp to_core(Op op) { return renumbered<core::ReduceOp>(op, Op::kBitXor, "hvd::Op"); }

core::Kind to_core(c_abi::Kind kind) {
  switch (kind) {
    case c_abi::Kind::kAllreduce: return core::Kind::kAllreduce;
    case c_abi::Kind::kAllgather: return core::Kind::kAllgather;
    case c_abi::Kind::kBroadcast: return core::Kind::kBroadcast;
    case c_abi::Kind::kAlltoall: return core::Kind::kAlltoall;
    case c_abi::Kind::kReducescatter: return core::Kind::kReducescatter;
    case c_abi::Kind::kReduce: return core::Kind::kReduce;
    case c_abi::Kind::kGather: return core::Kind::kGather;
    case c_abi::Kind::kScatter: return core::Kind::kScatter;
    case c_abi::Kind::kSend: return core::Kind::kSend;
    case c_abi::Kind::kReceive: return core::Kind::kReceive;
  }
  fail(ErrorCode::kUnsupported, "libhvdcpp ", HVDCPP_VERSION, " does not have this collective.");
}

core::Duration to_limit(double seconds, const char* call) {
  if (seconds >= 0)
    return std::chrono::ceil<core::Duration>(std::chrono::duration<double>(std::min(seconds, 1e9)));
  fail(ErrorCode::kInvalidArgument, call, ": the time limit is ", seconds, " s. Pass one of zero or more.");
}

core::Compression to_core(Compression compression) {
  return renumbered<core::Compression>(compression, Compression::kInt8, "hvd::Compression");
}

core::Tensor to_core(const c_abi::Tensor& tensor) {
  core::Tensor view{.data = static_cast<std::byte*>(tensor.data),
                    .dtype = renumbered<core::DType>(tensor.dtype, DType::kComplex128, "hvd::DType"),
                    .device = tensor.device.is_cuda() ? core::Device::kCuda : core::Device::kCpu,
                    .gpu = std::max(tensor.device.gpu, 0),
                    .shape = {tensor.shape.begin(), tensor.shape.end()}};
  const std::span strides(tensor.strides.items, tensor.strides.count);
  if (!is_possible(view)) {
    fail(ErrorCode::kInvalidArgument, "a tensor cannot have the shape ", bracketed(view.shape), ".");
  }
  if (!strides.empty() && strides.size() != view.shape.size()) {
    fail(ErrorCode::kInvalidArgument, "a tensor of the shape ", bracketed(view.shape), " has the strides ",
         bracketed(strides), ". Give it one for each dimension, or none.");
  }
  if (view.data == nullptr && view.size_bytes() > 0) {
    fail(ErrorCode::kInvalidArgument, "a tensor of the shape ", bracketed(view.shape),
         " has a null pointer for its data. Allocate it first.");
  }
  view.strides = ops::canonical_strides(view.shape, strides);
  return view;
}

std::vector<core::Tensor> to_core(c_abi::List<c_abi::Tensor> tensors) {
  std::vector<core::Tensor> views;
  views.reserve(tensors.count);
  for (const c_abi::Tensor& tensor : tensors) views.push_back(to_core(tensor));
  return views;
}

std::vector<core::Term> to_core(c_abi::List<c_abi::Term> terms) {
  std::vector<core::Term> copies;
  copies.reserve(terms.count);
  for (const c_abi::Term& term : terms) copies.push_back({to_string(term.subject), to_string(term.value)});
  return copies;
}

}  // namespace hvd::api

namespace hvd::c_abi {

const char* hvdcpp_version() noexcept { return HVDCPP_VERSION; }

void hvdcpp_free_failure(Failure* failure) noexcept {
  if (failure != &api::out_of_memory) delete static_cast<api::OwnedFailure*>(failure);
}

}  // namespace hvd::c_abi
