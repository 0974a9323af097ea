#include "core/engine/executor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "core/engine/overlapping_tensors.h"

namespace hvd::core {
namespace {

using ops::Bytes;
using ops::ConstBytes;
using ops::OwnedTensor;
using ops::Piece;

/// Where tasks run: a process set, with the memory and the backend of one device.
struct Target {
  const SetContext& set;
  const ops::Memory& memory;
  ops::Backend& backend;
  const Device device = memory.device();

  bool holds(const TensorSpec& spec) const { return spec.device == device; }
};

/// Contiguous temporary tensors. They replace a tensor whose layout differs from the one that the ranks
/// agreed on, and the tensors that a rank in join() does not have.
class Scratch {
 public:
  explicit Scratch(const Target& target) : memory_(target.memory) {}

  /// The elements of `tensor` in the order of `strides`.
  std::byte* readable(const Tensor& tensor, const Shape& strides = {}) {
    return tensor.strides == strides ? tensor.data : copy(tensor, strides);
  }

  std::byte* copy(const Tensor& tensor, const Shape& strides) {
    const Tensor& flat = allocate(tensor.dtype, tensor.shape, strides);
    memory_.copy(tensor, flat);
    return flat.data;
  }

  /// Memory in the order of `strides` that `write_back` copies into `tensor`.
  std::byte* writable(const Tensor& tensor, const Shape& strides) {
    if (tensor.strides == strides) return tensor.data;
    outputs_.emplace_back(tensors_.size(), &tensor);
    return allocate(tensor.dtype, tensor.shape, strides).data;
  }

  Piece identity(const TensorSpec& spec, ops::Combine combine) {
    const Tensor& flat = tensors_.emplace_back(memory_.identity(spec.dtype, spec.shape, combine)).view;
    return {flat.data, flat.data, flat.size_bytes()};
  }

  void write_back() const {
    for (const auto& [index, tensor] : outputs_) memory_.copy(tensors_[index].view, *tensor);
  }

 private:
  const Tensor& allocate(DType dtype, const Shape& shape, const Shape& strides) {
    return tensors_.emplace_back(memory_.allocate(dtype, shape, strides)).view;
  }

  const ops::Memory& memory_;
  std::vector<OwnedTensor> tensors_;
  std::vector<std::pair<size_t, const Tensor*>> outputs_;
};

const Request& request_of(const Task& task) { return *task.decision->key.request; }

ops::Reduction reduction_of(const Task& task, DType dtype, const SetContext& set) {
  const Request& request = request_of(task);
  ops::Reduction reduction{.dtype = dtype,
                           .prescale = request.prescale,
                           .postscale = request.postscale,
                           .compression = request.compression};
  if (request.op == ReduceOp::kAverage) reduction.divisor = set.members.size();
  if (request.op == ReduceOp::kMin) reduction.combine = ops::Combine::kMin;
  if (request.op == ReduceOp::kMax) reduction.combine = ops::Combine::kMax;
  if (request.op == ReduceOp::kProduct) reduction.combine = ops::Combine::kProduct;
  return reduction;
}

Piece piece_of(const Task& task, size_t index, Scratch& scratch, const OverlappingTensors& overlapping) {
  const Shape& strides = task.agreed_strides(index);
  const Tensor& input = task.operation->inputs[index];
  const size_t size = input.size_bytes();
  if (std::byte* copy = overlapping.copy_of(input)) return {copy, copy, size};
  const std::byte* in = scratch.readable(input, strides);
  std::byte* out = scratch.writable(task.operation->output(index), strides);
  const bool partly_overlap = in != out && std::less()(in, out + size) && std::less()(out, in + size);
  return {partly_overlap ? scratch.copy(input, strides) : in, out, size};
}

/// In a fused all-reduce where this rank has data for only some tasks, the backend must not prescale: that
/// would change the identity values of the others. So the real data is prescaled here.
Piece prescaled(Piece piece, DType dtype, double factor, const Target& target) {
  target.memory.scale(dtype, piece, factor);
  return {piece.out, piece.out, piece.size};
}

void allreduce(std::span<const Task> tasks, const Target& target) {
  const bool has_identity = std::ranges::any_of(tasks, [](const Task& task) { return !task.operation; });
  uint32_t dtypes = 0;
  for (const Task& task : tasks) {
    for (const TensorSpec& spec : request_of(task).tensors) {
      if (target.holds(spec)) dtypes |= 1U << static_cast<int>(spec.dtype);
    }
  }
  OverlappingTensors overlapping(target.memory);
  overlapping.copy_from(tasks);
  std::vector<Piece> pieces;
  for (; dtypes != 0; dtypes &= dtypes - 1, pieces.clear()) {
    auto reduction = reduction_of(tasks[0], static_cast<DType>(std::countr_zero(dtypes)), target.set);
    const double own_prescale = has_identity ? std::exchange(reduction.prescale, 1.0) : 1.0;
    Scratch scratch(target);
    for (const Task& task : tasks) {
      const std::vector<TensorSpec>& specs = request_of(task).tensors;
      for (size_t i = 0; i < specs.size(); ++i) {
        if (specs[i].dtype != reduction.dtype || !target.holds(specs[i])) continue;
        pieces.push_back(task.operation != nullptr ? piece_of(task, i, scratch, overlapping)
                                                   : scratch.identity(specs[i], reduction.combine));
        if (task.operation != nullptr && own_prescale != 1.0) {
          pieces.back() = prescaled(pieces.back(), reduction.dtype, own_prescale, target);
        }
      }
    }
    target.backend.allreduce(pieces, reduction);
    scratch.write_back();
  }
  overlapping.write_back();
}

void broadcast(std::span<const Task> tasks, const Target& target) {
  const int root = request_of(tasks[0]).target;
  // A broadcast changes nothing that it reads. The copies only serve to notice results that differ.
  OverlappingTensors overlapping(target.memory);
  if (target.device == Device::kCpu && target.set.rank != root) overlapping.copy_from(tasks);
  Scratch scratch(target);
  std::vector<Piece> pieces;
  for (const Task& task : tasks) {
    for (size_t i = 0; i < task.operation->inputs.size(); ++i) {
      if (target.holds(request_of(task).tensors[i]))
        pieces.push_back(piece_of(task, i, scratch, overlapping));
    }
  }
  if (pieces.empty()) return;
  target.backend.broadcast(pieces, target.set.members.position_of(root));
  scratch.write_back();
  overlapping.write_back();
}

/// Cuts a row-major tensor's memory into runs of `rows[m]` rows.
template <class Span>
std::vector<Span> cut(std::byte* data, const TensorSpec& spec, std::span<const int64_t> rows) {
  const int64_t row_length = ops::element_count(std::span(spec.shape).subspan(1));
  std::vector<Span> parts;
  parts.reserve(rows.size());
  for (const int64_t count : rows) {
    data += parts.emplace_back(data, static_cast<size_t>(count * row_length) * size_of(spec.dtype)).size();
  }
  return parts;
}

OwnedTensor allocate_rows(const TensorSpec& spec, std::span<const int64_t> rows, const Target& target) {
  Shape shape = spec.shape;
  shape[0] = std::reduce(rows.begin(), rows.end());
  return target.memory.allocate(spec.dtype, std::move(shape), {});
}

/// Cuts a list of counts into one equal part for each member.
template <class Span>
std::vector<Span> cut_counts(std::vector<int64_t>& counts, size_t members) {
  const std::vector lengths(members, static_cast<int64_t>(counts.size() / members));
  return cut<Span>(reinterpret_cast<std::byte*>(counts.data()), {.dtype = DType::kInt64, .shape = {kAnyRows}},
                   lengths);
}

/// Row counts travel here, not in the negotiation, so a request stays cached when they change.
void allgather(const Task& task, const Target& target) {
  const std::vector<TensorSpec>& specs = request_of(task).tensors;
  const auto members = static_cast<size_t>(target.set.members.size());
  std::vector<int64_t> own_rows(specs.size());
  for (size_t i = 0; task.operation != nullptr && i < specs.size(); ++i) {
    own_rows[i] = task.operation->inputs[i].shape[0];
  }
  std::vector<int64_t> all_rows(members * specs.size());
  target.set.backend->allgather(std::as_bytes(std::span(own_rows)), cut_counts<Bytes>(all_rows, members));

  std::vector<int64_t> rows(members);
  for (size_t i = 0; i < specs.size(); ++i) {
    for (size_t member = 0; member < members; ++member) rows[member] = all_rows[member * specs.size() + i];
    OwnedTensor result = allocate_rows(specs[i], rows, target);
    Scratch scratch(target);
    const Tensor* input = task.operation != nullptr ? &task.operation->inputs[i] : nullptr;
    target.backend.allgather(
        input != nullptr ? ConstBytes(scratch.readable(*input), input->size_bytes()) : ConstBytes(),
        cut<Bytes>(result.view.data, specs[i], rows));
    if (task.operation != nullptr) task.operation->results.push_back(std::move(result));
  }
}

void alltoall(const Task& task, const Target& target) {
  Operation& operation = *task.operation;
  const TensorSpec& spec = request_of(task).tensors[0];
  const size_t members = operation.splits.size();
  operation.received_splits.resize(members);
  target.set.backend->alltoall(cut_counts<ConstBytes>(operation.splits, members),
                               cut_counts<Bytes>(operation.received_splits, members));
  const Tensor& result =
      operation.results.emplace_back(allocate_rows(spec, operation.received_splits, target)).view;
  Scratch scratch(target);
  target.backend.alltoall(cut<ConstBytes>(scratch.readable(operation.inputs[0]), spec, operation.splits),
                          cut<Bytes>(result.data, spec, operation.received_splits));
}

void reducescatter(const Task& task, const Target& target) {
  const std::vector<TensorSpec>& specs = request_of(task).tensors;
  const SetContext& set = target.set;
  const int members = set.members.size();
  for (size_t i = 0; i < specs.size(); ++i) {
    const int64_t total = specs[i].shape[0];
    std::vector<int64_t> rows(static_cast<size_t>(members), total / members);
    std::for_each_n(rows.begin(), total % members, [](int64_t& count) { ++count; });
    const auto own_rows = std::span(rows).subspan(set.members.position_of(set.rank), 1);
    const Tensor& result =
        task.operation->results.emplace_back(allocate_rows(specs[i], own_rows, target)).view;
    Scratch scratch(target);
    target.backend.reducescatter(cut<ConstBytes>(scratch.readable(task.operation->inputs[i]), specs[i], rows),
                                 {result.data, result.size_bytes()}, reduction_of(task, specs[i].dtype, set));
  }
}

}  // namespace

void execute(std::span<const Task> tasks, const SetContext& set, const ops::Memory& memory,
             ops::Backend& backend) {
  const Target target{set, memory, backend};
  const Request& request = request_of(tasks[0]);
  if (request.op == ReduceOp::kAdasum && request.kind == Kind::kAllreduce && target.device == Device::kCpu) {
    return allreduce(tasks, {set, memory, *set.adasum(set.rank)});
  }
  // These two may be fused, or mix devices. The other kinds come alone, and have one device.
  if (request.kind == Kind::kAllreduce) return allreduce(tasks, target);
  if (request.kind == Kind::kBroadcast) return broadcast(tasks, target);
  if (!request.uses(target.device)) return;
  switch (request.kind) {
    case Kind::kAllgather: return allgather(tasks[0], target);
    case Kind::kAlltoall: return alltoall(tasks[0], target);
    case Kind::kReducescatter: return reducescatter(tasks[0], target);
    default: return;
  }
}

}  // namespace hvd::core
