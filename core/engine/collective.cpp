#include "core/engine/collective.h"

#include <algorithm>
#include <cmath>

#include "core/engine/parts.h"
#include "ops/cpu/kernels.h"

namespace hvd::core {
namespace {

constexpr size_t kLongestName = size_t{16} << 10;
/// Up to this size, a copy costs an adapter less than holding on to the memory does.
constexpr size_t kLargestCopy = size_t{64} << 10;

void check_int8(const Collective& collective) {
  if (collective.op != ReduceOp::kAverage && collective.op != ReduceOp::kSum) {
    collective.refuse(ErrorCode::kInvalidArgument, "int8 compression works with Average and Sum, not with ",
                      name_of(collective.op), ". Leave the compression out, or use fp16 or bf16.");
  }
  for (const Tensor& tensor : collective.inputs) {
    if (tensor.device == Device::kCpu) continue;
    collective.refuse(
        ErrorCode::kInvalidArgument,
        "int8 compression is for CPU tensors, and NCCL cannot use it. Use fp16 or bf16 for CUDA tensors.");
  }
}

void check_reduction(const Collective& collective) {
  if (collective.compression == Compression::kInt8) check_int8(collective);
  const ReduceOp op = collective.op;
  if (collective.kind == Kind::kReducescatter && !collective.flat && op != ReduceOp::kAverage &&
      op != ReduceOp::kSum) {
    collective.refuse(ErrorCode::kUnsupported, "Reducescatter only supports AVERAGE and SUM, not ",
                      name_of(op), ". Use allreduce for that.");
  }
  if (collective.kind != Kind::kAllreduce && op == ReduceOp::kAdasum) {
    collective.refuse(ErrorCode::kUnsupported, "Adasum works only in an allreduce. Use that, or another op.");
  }
  const bool is_bitwise = op >= ReduceOp::kBitAnd;
  if (is_bitwise && (collective.prescale != 1.0 || collective.postscale != 1.0)) {
    collective.refuse(ErrorCode::kInvalidArgument, name_of(op), " cannot be scaled. Leave the factors at 1.");
  }
  if (!std::isfinite(collective.prescale) || !std::isfinite(collective.postscale)) {
    collective.refuse(ErrorCode::kInvalidArgument, "the scale factors must be finite, but they are ",
                      collective.prescale, " and ", collective.postscale, ".");
  }
  for (const Tensor& tensor : collective.inputs) {
    if (is_integer(tensor.dtype) && op == ReduceOp::kAdasum) {
      collective.refuse(ErrorCode::kInvalidArgument, "Adasum is not defined for ", name_of(tensor.dtype),
                        ". Cast the tensor to a floating-point dtype.");
    }
    if (is_bitwise && !is_integer(tensor.dtype)) {
      collective.refuse(ErrorCode::kInvalidArgument, name_of(op), " is not defined for ",
                        name_of(tensor.dtype), ". Pass integers or booleans.");
    }
    if (is_complex(tensor.dtype) && (op == ReduceOp::kMin || op == ReduceOp::kMax)) {
      collective.refuse(ErrorCode::kInvalidArgument, name_of(op), " is not defined for ",
                        name_of(tensor.dtype), ". Reduce the real and imaginary parts, or the magnitude.");
    }
  }
}

void check_peer(const Collective& collective, const RankSet& members) {
  const Kind kind = collective.kind;
  const bool takes_any = kind == Kind::kReceive && collective.root == kAnySource;
  if ((has_root(kind) || is_point_to_point(kind)) && !takes_any && !members.contains(collective.root)) {
    const char* role = has_root(kind) ? "root" : kind == Kind::kSend ? "destination" : "source";
    collective.refuse(ErrorCode::kInvalidArgument, "invalid ", role, " rank ", collective.root,
                      ". Pass the global rank of a member: ", members.to_string(), ".");
  }
  if (!is_point_to_point(kind)) return;
  if (collective.tag < 0) {
    collective.refuse(ErrorCode::kInvalidArgument, "the tag is ", collective.tag, ". Pass 0 or more.");
  }
  if (collective.inputs.size() != 1 || !collective.outputs.empty() || !collective.name.empty()) {
    collective.refuse(ErrorCode::kInvalidArgument, "it takes one tensor, and a tag in place of a name.");
  }
}

void check_tensors(const Collective& collective, bool has_unused_outputs) {
  // A broadcast may mix devices, because an optimizer's state on a GPU keeps its step counters on the CPU.
  const bool may_mix = collective.mixes_devices || collective.kind == Kind::kBroadcast;
  for (const Tensor& tensor : collective.inputs) {
    if (tensor.device != collective.inputs[0].device && !may_mix) {
      collective.refuse(ErrorCode::kUnsupported,
                        "a group cannot hold both CPU and CUDA tensors. Make one call for each device.");
    }
    if (tensor.shape.empty() && !keeps_shape(collective.kind)) {
      collective.refuse(ErrorCode::kInvalidArgument,
                        "a scalar has no first dimension to work along. Reshape it to [1].");
    }
  }
  if (collective.outputs.empty() || has_unused_outputs) return;
  // The rows of a result may depend on the other ranks, so they are checked when it runs.
  const int first = keeps_shape(collective.kind) ? 0 : 1;
  const auto matches = [first](const Tensor& a, const Tensor& b) {
    return a.dtype == b.dtype && a.device == b.device && a.shape.size() == b.shape.size() &&
           std::equal(a.shape.begin() + first, a.shape.end(), b.shape.begin() + first);
  };
  if (!std::ranges::equal(collective.inputs, collective.outputs, matches)) {
    collective.refuse(ErrorCode::kInvalidArgument, "each output needs its input's shape, dtype and device",
                      first == 0 ? "." : ", except for the number of rows.");
  }
}

std::vector<int64_t> checked_splits(const Collective& collective, int members, bool is_root) {
  if (collective.inputs.size() != 1) collective.refuse(ErrorCode::kInvalidArgument, "it takes one tensor.");
  const int64_t rows = collective.inputs[0].shape[0];
  const bool is_scatter = collective.kind == Kind::kScatter;
  if (is_scatter && !is_root) return share_rows(0, members);
  if (!collective.splits) {
    if (is_scatter || rows % members == 0) return share_rows(rows, members);
    collective.refuse(ErrorCode::kInvalidArgument, rows, " rows do not divide among ", members,
                      " ranks. Pass splits.");
  }
  const std::vector<int64_t>& splits = *collective.splits;
  int64_t left = rows;
  const auto fits = [&](int64_t split) { return split >= 0 && (left -= split) >= 0; };
  if (std::ssize(splits) == members && std::ranges::all_of(splits, fits)) return splits;
  collective.refuse(ErrorCode::kInvalidArgument, "splits is ", bracketed(splits), ", but it needs ", members,
                    " counts, none negative, that sum to at most the tensor's ", rows, " rows.");
}

std::vector<int64_t> checked_roots(const Collective& collective, const std::vector<int64_t>& splits,
                                   int members) {
  int64_t left = std::ssize(collective.inputs);
  const auto fits = [&](int64_t split) { return split >= 0 && (left -= split) >= 0; };
  if (std::ssize(splits) == members && std::ranges::all_of(splits, fits) && left == 0) return splits;
  collective.refuse(ErrorCode::kInvalidArgument, "splits is ", bracketed(splits), ", but it needs ", members,
                    " counts, none negative, that sum to the ", collective.inputs.size(), " tensors.");
}

TensorSpec spec_of(const Tensor& tensor, const Request& request) {
  if (request.flat) return {tensor.dtype, tensor.device, {ops::element_count(tensor.shape)}};
  const Kind kind = request.kind;
  TensorSpec spec{.dtype = tensor.dtype, .device = tensor.device, .shape = tensor.shape};
  if (!keeps_shape(kind) && kind != Kind::kReducescatter) spec.shape[0] = kAnyRows;
  const bool may_keep_layout = kind == Kind::kAllreduce || kind == Kind::kBroadcast;
  if (may_keep_layout && !tensor.strides.empty() && ops::is_dense(tensor)) spec.strides = tensor.strides;
  return spec;
}

}  // namespace

std::vector<int64_t> share_rows(int64_t rows, int members) {
  std::vector<int64_t> shares(static_cast<size_t>(members), rows / members);
  std::for_each_n(shares.begin(), rows % members, [](int64_t& count) { ++count; });
  return shares;
}

bool copies_inputs(const Collective& collective) {
  const Kind kind = collective.kind;
  if (collective.flat || (keeps_shape(kind) && kind != Kind::kSend && collective.outputs.empty()))
    return false;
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

Handle prepare(Collective&& collective, const ProcessSet& set, int rank) {
  const Kind kind = collective.kind;
  const bool is_root = collective.root == rank;
  if (!collective.flat && (kind == Kind::kAllgather || kind == Kind::kGather)) {
    for (Tensor& input : collective.inputs) {
      if (input.shape.empty()) input.shape = {1};  // A scalar is one row.
    }
  }
  if (collective.name.size() > kLongestName) {
    fail(ErrorCode::kInvalidArgument, name_of(kind), ": the name has ", collective.name.size(),
         " bytes, and the limit is ", kLongestName, ". Use a shorter one.");
  }
  check_peer(collective, set.members);
  const bool has_parts = collective.flat && !keeps_shape(kind) && kind != Kind::kOrderedBarrier;
  const bool has_unused_outputs = !is_root && (kind == Kind::kReduce || kind == Kind::kGather);
  if (!has_parts) check_tensors(collective, has_unused_outputs);
  if (reduces(kind)) check_reduction(collective);

  auto operation = std::make_shared<Operation>();
  auto request = std::make_shared<Request>();
  if (has_parts) {
    request->tensors = plan_parts(collective, set, rank, *operation);
  } else if (kind == Kind::kAlltoall || kind == Kind::kScatter) {
    operation->splits = checked_splits(collective, set.members.size(), is_root);
  } else if (kind == Kind::kBroadcast && collective.splits) {
    operation->splits = checked_roots(collective, *collective.splits, set.members.size());
    collective.fusable = false;
  }
  if (collective.detached && kind == Kind::kAllreduce) operation->state = Operation::State::kDetached;
  operation->inputs = std::move(collective.inputs);
  operation->only_reads =
      kind == Kind::kSend || (kind == Kind::kReduce && !is_root) || collective.lacks_memory;
  if (!operation->only_reads) operation->outputs = std::move(collective.outputs);
  operation->labels = std::move(collective.labels);
  operation->residuals = std::move(collective.residuals);
  operation->time_limit = collective.time_limit;

  request->kind = kind;
  request->set = collective.set;
  request->name = std::move(collective.name);
  request->op = collective.op;
  request->prescale = collective.prescale;
  request->postscale = collective.postscale;
  request->target = has_root(kind) || is_point_to_point(kind) ? collective.root : 0;
  request->tag = is_point_to_point(kind) ? collective.tag : 0;
  request->terms = std::move(collective.terms);
  request->fusable = collective.fusable && !collective.flat;
  request->joinable = !collective.flat &&
                      (kind == Kind::kAllreduce || (kind == Kind::kAllgather && collective.tolerates_join));
  request->compression = collective.compression;
  request->flat = collective.flat;
  request->lacks_memory = collective.lacks_memory;
  if (collective.flat) request->members = set.members;
  if (!has_parts) request->tensors.reserve(operation->inputs.size());
  for (size_t i = 0; !has_parts && i < operation->inputs.size(); ++i) {
    request->tensors.push_back(
        spec_of(keeps_shape(kind) ? operation->output(i) : operation->inputs[i], *request));
  }
  operation->key.request = std::move(request);
  return operation;
}

}  // namespace hvd::core
