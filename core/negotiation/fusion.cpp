#include "core/negotiation/fusion.h"

#include <algorithm>

namespace hvd::core {
namespace {

bool is_fusable(const Decision& decision) {
  const Request& request = *decision.key.request;
  return decision.objection.empty() && request.fusable &&
         (request.kind == Kind::kAllreduce || request.kind == Kind::kBroadcast);
}

bool are_compatible(const Decision& first, const Decision& second) {
  const Request& a = *first.key.request;
  const Request& b = *second.key.request;
  return a.kind == b.kind && a.set == b.set && a.op == b.op && a.prescale == b.prescale &&
         a.postscale == b.postscale && a.target == b.target && first.absent == second.absent &&
         a.compression == b.compression;
}

size_t size_bytes(const Request& request) {
  size_t size = 0;
  for (const TensorSpec& tensor : request.tensors) {
    size += static_cast<size_t>(ops::element_count(tensor.shape)) * size_of(tensor.dtype);
  }
  return size;
}

}  // namespace

std::vector<FusedDecisions> plan_fusion(std::span<const Decision> batch, size_t threshold) {
  struct OpenGroup {
    size_t index;
    size_t size;
  };
  std::vector<FusedDecisions> groups;
  std::vector<OpenGroup> open;
  for (const Decision& decision : batch) {
    if (decision.key.request->kind == Kind::kReceive && !groups.empty()) {
      groups.back().push_back(&decision);
      continue;
    }
    if (batch.size() == 1 || threshold == 0 || !is_fusable(decision)) {
      // A later request must not be fused into a group that runs before a barrier or a change of the sets.
      if (!moves_tensors(decision.key.request->kind)) open.clear();
      groups.push_back({&decision});
      continue;
    }
    const size_t size = size_bytes(*decision.key.request);
    const auto match = std::ranges::find_if(
        open, [&](const OpenGroup& group) { return are_compatible(*groups[group.index][0], decision); });
    if (match != open.end() && match->size + size <= threshold) {
      groups[match->index].push_back(&decision);
      match->size += size;
      continue;
    }
    if (match != open.end()) open.erase(match);
    open.push_back({groups.size(), size});
    groups.push_back({&decision});
  }
  return groups;
}

}  // namespace hvd::core
