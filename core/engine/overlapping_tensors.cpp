#include "core/engine/overlapping_tensors.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "ops/footprint.h"

namespace hvd::core {
namespace {

/// A task's position, and that of one of its tensors.
using Place = std::pair<size_t, size_t>;

struct Range {
  uintptr_t begin;
  uintptr_t end;
  bool is_written;
  Place place;
};

std::vector<Range> ranges_of(std::span<const Task> tasks, Device device) {
  std::vector<Range> ranges;
  ranges.reserve(2 * tasks.size() * tasks[0].decision->key.request->tensors.size());
  const auto add = [&](std::span<const Tensor> tensors, bool is_written, size_t task) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const ops::Footprint footprint(tensors[i]);
      if (footprint.device != device || footprint.size() == 0) continue;
      ranges.push_back({footprint.begin, footprint.end, is_written, {task, i}});
    }
  };
  for (size_t task = 0; task < tasks.size(); ++task) {
    const Operation* operation = tasks[task].operation;
    if (operation == nullptr) continue;
    add(operation->inputs, operation->outputs.empty(), task);
    add(operation->outputs, /*is_written=*/true, task);
  }
  return ranges;
}

/// The tensors in each chain of overlapping ranges that has two tensors or more, and is written to.
std::vector<Place> find_overlaps(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::begin);
  std::vector<Place> places;
  for (auto first = ranges.begin(); first != ranges.end();) {
    auto last = first;
    bool is_written = false;
    bool has_several = false;
    for (uintptr_t end = first->end; last != ranges.end() && last->begin < end; ++last) {
      end = std::max(end, last->end);
      is_written = is_written || last->is_written;
      has_several = has_several || last->place != first->place;
    }
    for (; first != last; ++first) {
      if (is_written && has_several) places.push_back(first->place);
    }
  }
  return places;
}

Tensor bytes_of(const Tensor& dense, const Operation::Skipped& part) {
  return {.data = dense.data + part.offset,
          .dtype = DType::kUInt8,
          .device = dense.device,
          .gpu = dense.gpu,
          .shape = {static_cast<int64_t>(part.size)}};
}

bool holds(const Tensor& tensor, const Tensor& flat) {
  if (tensor.strides == flat.strides) return std::memcmp(tensor.data, flat.data, flat.size_bytes()) == 0;
  const ops::OwnedTensor alike(flat.dtype, flat.shape, flat.strides);
  ops::copy(tensor, alike.view);
  return holds(alike.view, flat);
}

}  // namespace

void OverlappingTensors::search(std::span<const Task> tasks) {
  std::vector<Place> places = find_overlaps(ranges_of(tasks, memory_.device()));
  for (size_t task = 0; task < tasks.size(); ++task) {
    const Operation* operation = tasks[task].operation;
    if (operation == nullptr) continue;
    for (const Operation::Skipped& part : operation->skipped) {
      if (operation->inputs[part.index].device == memory_.device()) places.emplace_back(task, part.index);
    }
  }
  std::ranges::sort(places);
  for (const auto& [task, index] : places) add(tasks[task], index);
}

void OverlappingTensors::add(const Task& task, size_t index) {
  const Tensor& input = task.operation->inputs[index];
  if (copies_.contains(&input)) return;
  ops::OwnedTensor flat = memory_.allocate(input.dtype, input.shape, task.agreed_strides(index));
  memory_.copy(input, flat.view);
  in_order_.push_back(&copies_.emplace(&input, Copy{task.operation, index, std::move(flat)}).first->second);
}

void OverlappingTensors::store_all() const {
  for (const Copy* copy : in_order_) store(*copy);
  if (memory_.device() != Device::kCpu) return;
  for (const Copy* copy : in_order_) {
    Operation& operation = *copy->operation;
    if (!operation.warning.empty() || holds(operation.output(copy->index), copy->flat.view)) continue;
    const Request& request = *operation.key.request;
    operation.warning =
        cat(request.title(), ": tensor ", copy->index,
            " overlaps another one in memory, and their results differ, so it does not hold its own. Check "
            "that all ranks tie the same tensors, or pass a copy.");
  }
}

void OverlappingTensors::store(const Copy& copy) const {
  const Tensor& output = copy.operation->output(copy.index);
  std::optional<ops::OwnedTensor> merged;
  for (const Operation::Skipped& part : copy.operation->skipped) {
    if (part.index != copy.index) continue;
    if (part.size == output.size_bytes()) return;
    if (!merged) {
      merged = memory_.allocate(output.dtype, output.shape, output.strides);
      memory_.copy(copy.flat.view, merged->view);
    }
    memory_.copy(bytes_of(output, part), bytes_of(merged->view, part));
  }
  memory_.copy(merged ? merged->view : copy.flat.view, output);
}

}  // namespace hvd::core
