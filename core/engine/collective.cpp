#include "core/engine/collective.h"

#include <algorithm>
#include <cmath>

#include "ops/cpu/kernels.h"

namespace hvd::core {
namespace {

constexpr size_t kLongestName = size_t{16} << 10;
/// Up to this size, a copy costs an adapter less than holding on to the memory does.
constexpr size_t kLargestCopy = size_t{64} << 10;

template <class... Parts>
[[noreturn]] void refuse(const Collective& collective, ErrorCode code, const Parts&... reason) {
  fail(code, name_of(collective.kind), collective.name.empty() ? "" : cat(" '", collective.name, "'"), ": ",
       reason...);
}

bool reduces(Kind kind) { return kind == Kind::kAllreduce || kind == Kind::kReducescatter; }

void check_reduction(const Collective& collective) {
  const ReduceOp op = collective.op;
  if (collective.kind == Kind::kReducescatter && op != ReduceOp::kAverage && op != ReduceOp::kSum) {
    refuse(collective, ErrorCode::kUnsupported, "Reducescatter only supports AVERAGE and SUM, not ",
           name_of(op), ". Use allreduce for that.");
  }
  if (!std::isfinite(collective.prescale) || !std::isfinite(collective.postscale)) {
    refuse(collective, ErrorCode::kInvalidArgument, "the scale factors must be finite, but they are ",
           collective.prescale, " and ", collective.postscale, ".");
  }
  for (const Tensor& tensor : collective.inputs) {
    if (is_integer(tensor.dtype) && op == ReduceOp::kAdasum) {
      refuse(collective, ErrorCode::kInvalidArgument, "Adasum is not defined for ", name_of(tensor.dtype),
             ". Cast the tensor to a floating-point dtype.");
    }
    if (is_complex(tensor.dtype) && (op == ReduceOp::kMin || op == ReduceOp::kMax)) {
      refuse(collective, ErrorCode::kInvalidArgument, name_of(op), " is not defined for ",
             name_of(tensor.dtype), ". Reduce the real and imaginary parts, or the magnitude.");
    }
  }
}

void check_tensors(const Collective& collective) {
  // A broadcast may mix devices, because an optimizer's state on a GPU keeps its step counters on the CPU.
  const bool may_mix = collective.mixes_devices || collective.kind == Kind::kBroadcast;
  for (const Tensor& tensor : collective.inputs) {
    if (tensor.device != collective.inputs[0].device && !may_mix) {
      refuse(collective, ErrorCode::kUnsupported,
             "a group cannot hold both CPU and CUDA tensors. Make one call for each device.");
    }
    if (tensor.shape.empty() && !keeps_shape(collective.kind)) {
      refuse(collective, ErrorCode::kInvalidArgument,
             "a scalar has no first dimension to work along. Reshape it to [1].");
    }
  }
  const auto matches = [](const Tensor& a, const Tensor& b) {
    return a.dtype == b.dtype && a.device == b.device && a.shape == b.shape;
  };
  if (!collective.outputs.empty() && !std::ranges::equal(collective.inputs, collective.outputs, matches)) {
    refuse(collective, ErrorCode::kInvalidArgument, "each output needs its input's shape, dtype and device.");
  }
}

std::vector<int64_t> checked_splits(const Collective& collective, int members) {
  if (collective.inputs.size() != 1) refuse(collective, ErrorCode::kInvalidArgument, "it takes one tensor.");
  const int64_t rows = collective.inputs[0].shape[0];
  if (!collective.splits) {
    if (rows % members == 0) return std::vector(static_cast<size_t>(members), rows / members);
    refuse(collective, ErrorCode::kInvalidArgument, rows, " rows do not divide among ", members,
           " ranks. Pass splits.");
  }
  const std::vector<int64_t>& splits = *collective.splits;
  int64_t left = rows;
  const auto fits = [&](int64_t split) { return split >= 0 && (left -= split) >= 0; };
  if (std::ssize(splits) == members && std::ranges::all_of(splits, fits)) return splits;
  refuse(collective, ErrorCode::kInvalidArgument, "splits is ", bracketed(splits), ", but it needs ", members,
         " counts, none negative, that sum to at most the tensor's ", rows, " rows.");
}

TensorSpec spec_of(const Tensor& tensor, Kind kind) {
  TensorSpec spec{.dtype = tensor.dtype, .device = tensor.device, .shape = tensor.shape};
  if (kind == Kind::kAllgather || kind == Kind::kAlltoall) spec.shape[0] = kAnyRows;
  if (keeps_shape(kind) && !tensor.strides.empty() && ops::is_dense(tensor)) spec.strides = tensor.strides;
  return spec;
}

}  // namespace

bool copies_inputs(const Collective& collective) {
  if (keeps_shape(collective.kind) && collective.outputs.empty()) return false;
  size_t size = 0;
  for (const Tensor& input : collective.inputs) {
    if (input.device != Device::kCpu) return false;
    size += input.size_bytes();
  }
  return size <= kLargestCopy;
}

void copy_inputs(Operation& operation) {
  operation.input_copies.reserve(operation.inputs.size());
  for (Tensor& input : operation.inputs) {
    const bool is_dense = input.strides.empty() || ops::is_dense(input);
    const Tensor& copy =
        operation.input_copies.emplace_back(input.dtype, input.shape, is_dense ? input.strides : Shape())
            .view;
    if (is_dense) {
      ops::cpu::copy(input.data, copy.data, input.size_bytes());
    } else {
      ops::copy(input, copy);
      input.strides.clear();
    }
    input.data = copy.data;
  }
}

Handle prepare(Collective collective, const RankSet& members) {
  const Kind kind = collective.kind;
  if (kind == Kind::kAllgather) {
    for (Tensor& input : collective.inputs) {
      if (input.shape.empty()) input.shape = {1};  // A scalar is one row.
    }
  }
  if (collective.name.size() > kLongestName) {
    fail(ErrorCode::kInvalidArgument, name_of(kind), ": the name has ", collective.name.size(),
         " bytes, and the limit is ", kLongestName, ". Use a shorter one.");
  }
  check_tensors(collective);
  if (reduces(kind)) check_reduction(collective);
  if (kind == Kind::kBroadcast && !members.contains(collective.root)) {
    refuse(collective, ErrorCode::kInvalidArgument, "invalid root rank ", collective.root,
           ". Pass the global rank of a member: ", members.to_string(), ".");
  }
  auto operation = std::make_shared<Operation>();
  if (kind == Kind::kAlltoall) operation->splits = checked_splits(collective, members.size());
  if (collective.detached && kind == Kind::kAllreduce) operation->state = Operation::State::kDetached;
  operation->inputs = std::move(collective.inputs);
  operation->outputs = std::move(collective.outputs);
  operation->labels = std::move(collective.labels);

  auto request = std::make_shared<Request>();
  request->kind = kind;
  request->set = collective.set;
  request->name = std::move(collective.name);
  request->op = collective.op;
  request->prescale = collective.prescale;
  request->postscale = collective.postscale;
  request->target = kind == Kind::kBroadcast ? collective.root : 0;
  request->fusable = collective.fusable;
  request->joinable = kind == Kind::kAllreduce || (kind == Kind::kAllgather && collective.tolerates_join);
  request->compression = collective.compression;
  request->tensors.reserve(operation->inputs.size());
  for (size_t i = 0; i < operation->inputs.size(); ++i) {
    request->tensors.push_back(spec_of(operation->output(i), kind));
  }
  operation->key.request = std::move(request);
  return operation;
}

}  // namespace hvd::core
