#include "core/engine/pending_memory.h"

#include <algorithm>
#include <bit>

namespace hvd::core {
namespace {

using ops::Footprint;

int size_class(const Footprint& footprint) { return static_cast<int>(std::bit_width(footprint.size())); }

bool is_in_place(const Operation& operation) {
  return keeps_shape(operation.key.request->kind) && operation.outputs.empty() && !operation.only_reads;
}

std::span<const Tensor> written_by(const Operation& operation) {
  return is_in_place(operation) ? operation.inputs : operation.outputs;
}

/// Returns whether it has warned. Broadcasts from one root give the same result in any order.
bool warn(Operation& operation, const Operation& earlier) {
  const Request& own = *operation.key.request;
  const Request& other = *earlier.key.request;
  if (own.kind == Kind::kBroadcast && other.kind == Kind::kBroadcast && own.target == other.target &&
      own.set == other.set) {
    return false;
  }
  if (!operation.warning.empty()) return true;
  operation.warning = cat(own.title(), ": its memory overlaps that of an earlier ", other.title(),
                          " which is still pending, and one of them overwrites it. The result can depend on "
                          "timing. Wait for the earlier call first, pass a copy, or make one grouped call.");
  return true;
}

bool reduce_alike(const Operation& first, const Operation& second) {
  const Request& a = *first.key.request;
  const Request& b = *second.key.request;
  // Adasum of a part is not a part of the Adasum.
  return a.kind == Kind::kAllreduce && b.kind == Kind::kAllreduce && a.op != ReduceOp::kAdasum &&
         is_in_place(first) && is_in_place(second) && a.op == b.op && a.set == b.set &&
         a.prescale == b.prescale && a.postscale == b.postscale && a.fusable == b.fusable;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides;
}

}  // namespace

void PendingMemory::Index::insert(Entry entry) {
  if (entry.footprint.size() == 0) return;
  const Position position(size_class(entry.footprint), entry.footprint.begin, entry.tensor);
  entries.emplace(position, std::move(entry));
}

void PendingMemory::Index::erase(const Tensor& tensor) {
  if (entries.empty()) return;
  const Footprint footprint(tensor);
  entries.erase({size_class(footprint), footprint.begin, &tensor});
}

template <class Visit>
void PendingMemory::Index::find(const Footprint& footprint, const Visit& visit) const {
  for (auto next = entries.begin(); next != entries.end();) {
    const int bits = std::get<0>(next->first);
    const uintptr_t lowest = footprint.begin - std::min(footprint.begin, uintptr_t{1} << std::min(bits, 63));
    for (next = entries.lower_bound({bits, lowest, nullptr});
         next != entries.end() && next->first < Position(bits, footprint.end, nullptr); ++next) {
      if (may_overlap(next->second.footprint, footprint) && !visit(next->second)) return;
    }
    if (std::get<0>(entries.rbegin()->first) == bits) return;
    next = entries.lower_bound({bits + 1, 0, nullptr});
  }
}

void PendingMemory::check(Operation& operation) const {
  for (size_t i = 0; i < written_by(operation).size(); ++i) check_output(operation, i);
  if (is_in_place(operation)) return;
  for (const Tensor& input : operation.inputs) {
    written_.find(Footprint(input), [&](const Entry& entry) { return !warn(operation, *entry.operation); });
  }
}

void PendingMemory::check_output(Operation& operation, size_t index) const {
  const Tensor& tensor = operation.output(index);
  const Footprint own(tensor);
  read_.find(own, [&](const Entry& entry) { return !warn(operation, *entry.operation); });
  written_.find(own, [&](const Entry& entry) {
    if (!warn(operation, *entry.operation)) return false;
    // After a wait, the caller may have concluded that the earlier one is done, and stored new values.
    if (entry.waits != waits_ || !reduce_alike(operation, *entry.operation)) return false;
    if (is_same_view(tensor, *entry.tensor)) {
      operation.skipped.push_back({index, 0, tensor.size_bytes()});
      return false;
    }
    if (tensor.dtype == entry.tensor->dtype && is_dense(tensor) && is_dense(*entry.tensor)) {
      const uintptr_t begin = std::max(own.begin, entry.footprint.begin);
      operation.skipped.push_back({index, begin - own.begin, std::min(own.end, entry.footprint.end) - begin});
    }
    return true;
  });
}

void PendingMemory::add(const Handle& operation) {
  for (const Tensor& tensor : written_by(*operation)) {
    written_.insert({Footprint(tensor), operation, &tensor, waits_});
  }
  if (is_in_place(*operation) || !operation->input_copies.empty()) return;
  for (const Tensor& tensor : operation->inputs)
    read_.insert({Footprint(tensor), operation, &tensor, waits_});
}

void PendingMemory::remove(const Operation& operation) {
  ++waits_;
  if (!operation.is_asynchronous) return;
  for (const Tensor& tensor : written_by(operation)) written_.erase(tensor);
  for (const Tensor& tensor : operation.inputs) read_.erase(tensor);
}

}  // namespace hvd::core
