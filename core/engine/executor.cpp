#include "core/engine/executor.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/engine/all_broadcast.h"
#include "core/engine/overlapping_tensors.h"
#include "core/engine/part_executor.h"
#include "core/engine/scratch.h"

namespace hvd::core {
namespace {

using ops::Piece;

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

/// A single number would take more bytes as int8, with its scale.
bool travels_as_int8(const Request& request, const TensorSpec& spec) {
  return request.compression == Compression::kInt8 && !is_integer(spec.dtype) && !is_complex(spec.dtype) &&
         ops::element_count(spec.shape) > 1;
}

ops::Residual* residual_of(const Task& task, size_t index) {
  const bool has_one = task.operation != nullptr && !task.operation->residuals.empty();
  return has_one ? task.operation->residuals[index].get() : nullptr;
}

void allreduce(std::span<const Task> tasks, const Target& target) {
  const bool has_identity = std::ranges::any_of(tasks, [](const Task& task) { return !task.operation; });
  uint32_t dtypes = 0;
  for (const Task& task : tasks) {
    for (const TensorSpec& spec : task.request().tensors) {
      if (target.holds(spec)) dtypes |= 1U << static_cast<int>(spec.dtype);
    }
  }
  OverlappingTensors overlapping(target.memory);
  overlapping.copy_from(tasks);
  std::vector<Piece> pieces;
  for (; dtypes != 0; dtypes &= dtypes - 1, pieces.clear()) {
    auto reduction =
        reduction_for(tasks[0].request(), static_cast<DType>(std::countr_zero(dtypes)), target.set);
    const double own_prescale = has_identity ? std::exchange(reduction.prescale, 1.0) : 1.0;
    Scratch scratch(target.memory);
    std::vector<ops::Int8Piece> rounded;
    for (const Task& task : tasks) {
      const std::vector<TensorSpec>& specs = task.request().tensors;
      for (size_t i = 0; i < specs.size(); ++i) {
        if (specs[i].dtype != reduction.dtype || !target.holds(specs[i])) continue;
        pieces.push_back(task.operation != nullptr ? piece_of(task, i, scratch, overlapping)
                                                   : scratch.identity(specs[i], reduction.combine));
        if (task.operation != nullptr && own_prescale != 1.0) {
          pieces.back() = prescaled(pieces.back(), reduction.dtype, own_prescale, target);
        }
        if (!travels_as_int8(task.request(), specs[i])) continue;
        rounded.push_back({pieces.back(), residual_of(task, i)});
        pieces.pop_back();
      }
    }
    if (!pieces.empty()) target.backend.allreduce(pieces, reduction);
    if (!rounded.empty()) target.backend.allreduce_int8(rounded, reduction);
    scratch.write_back();
  }
  overlapping.write_back();
}

void broadcast(std::span<const Task> tasks, const Target& target) {
  const int root = tasks[0].request().target;
  // A broadcast changes nothing that it reads. The copies only serve to notice results that differ.
  OverlappingTensors overlapping(target.memory);
  if (target.device == Device::kCpu && target.set.rank != root) overlapping.copy_from(tasks);
  Scratch scratch(target.memory);
  std::vector<Piece> pieces;
  for (const Task& task : tasks) {
    for (size_t i = 0; i < task.operation->inputs.size(); ++i) {
      if (target.holds(task.request().tensors[i])) pieces.push_back(piece_of(task, i, scratch, overlapping));
    }
  }
  if (pieces.empty()) return;
  target.backend.broadcast(pieces, target.set.members.position_of(root));
  scratch.write_back();
  overlapping.write_back();
}

/// A broadcast with splits, in which each member is the root of some of the tensors.
void broadcast_by_splits(const Task& task, const Target& target) {
  OverlappingTensors overlapping(target.memory);
  if (target.device == Device::kCpu) overlapping.copy_from({&task, 1});
  Scratch scratch(target.memory);
  const std::vector<int64_t>& splits = task.operation->splits;
  std::vector<std::vector<Piece>> pieces(splits.size());
  for (size_t root = 0, i = 0; root < splits.size(); ++root) {
    for (const size_t end = i + static_cast<size_t>(splits[root]); i < end; ++i) {
      if (target.holds(task.request().tensors[i]))
        pieces[root].push_back(piece_of(task, i, scratch, overlapping));
    }
  }
  const auto roots = std::ranges::count_if(pieces, [](const auto& own) { return !own.empty(); });
  if (target.device == Device::kCpu && roots > 1) {
    broadcast_from_all(pieces, target.set.members.position_of(target.set.rank), target.backend);
  } else {
    for (size_t root = 0; root < pieces.size(); ++root) {
      if (!pieces[root].empty()) target.backend.broadcast(pieces[root], static_cast<int>(root));
    }
  }
  scratch.write_back();
  overlapping.write_back();
}

}  // namespace

ops::Reduction reduction_for(const Request& request, DType dtype, const ProcessSet& set) {
  using enum ops::Combine;
  static constexpr std::array kCombines{kSum, kSum, kSum, kMin, kMax, kProduct, kBitAnd, kBitOr, kBitXor};
  return {.dtype = dtype,
          .combine = kCombines.at(static_cast<size_t>(request.op)),
          .prescale = request.prescale,
          .divisor = request.op == ReduceOp::kAverage ? set.members.size() : 1,
          .postscale = request.postscale,
          .compression = request.compression};
}

void execute(std::span<const Task> tasks, const SetContext& set, const ops::Memory& memory,
             ops::Backend& backend) {
  const Target target{set, memory, backend};
  const Request& request = tasks[0].request();
  if (request.op == ReduceOp::kAdasum && request.kind == Kind::kAllreduce && target.device == Device::kCpu) {
    return allreduce(tasks, {set, memory, *set.adasum(set.rank)});
  }
  // These two may be fused, or mix devices. The other kinds have one device.
  if (request.kind == Kind::kAllreduce) return allreduce(tasks, target);
  if (request.kind == Kind::kBroadcast) {
    return tasks[0].operation->splits.empty() ? broadcast(tasks, target)
                                              : broadcast_by_splits(tasks[0], target);
  }
  if (request.uses(target.device)) execute_in_parts(tasks, target);
}

}  // namespace hvd::core
