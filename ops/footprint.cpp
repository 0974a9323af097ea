#include "ops/footprint.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace hvd::ops {

Footprint::Footprint(const Tensor& tensor)
    : device(tensor.device),
      begin(reinterpret_cast<uintptr_t>(tensor.data)),
      end(begin + tensor.size_bytes()) {
  if (tensor.strides.empty() || begin == end) return;
  const Shape strides = byte_strides(tensor);
  std::vector<std::pair<uintptr_t, uintptr_t>> step_and_count;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    const auto step = static_cast<uintptr_t>(std::abs(strides[dim]));
    const auto count = static_cast<uintptr_t>(tensor.shape[dim] - 1);
    if (strides[dim] < 0) begin -= step * count;
    if (count > 0) step_and_count.emplace_back(step, count);
  }
  std::ranges::sort(step_and_count);
  uintptr_t length = size_of(tensor.dtype);
  for (const auto& [step, count] : step_and_count) {
    for (Runs& inner : runs) inner.period = std::gcd(inner.period, step);
    if (step > length) runs.push_back({step, length});
    length += step * count;
  }
  end = begin + length;
}

bool may_overlap(const Footprint& a, const Footprint& b) {
  if (a.device != b.device || std::max(a.begin, b.begin) >= std::min(a.end, b.end)) return false;
  // The last entry is the whole extent, as a single run.
  const auto runs_at = [](const Footprint& footprint, size_t index) {
    return index < footprint.runs.size() ? footprint.runs[index] : Footprint::Runs{0, footprint.size()};
  };
  for (size_t i = 0; i <= a.runs.size(); ++i) {
    for (size_t k = 0; k <= b.runs.size(); ++k) {
      const uintptr_t period = std::gcd(runs_at(a, i).period, runs_at(b, k).period);
      if (period == 0) continue;
      const uintptr_t shift = (b.begin % period + period - a.begin % period) % period;
      if (shift >= runs_at(a, i).length && shift + runs_at(b, k).length <= period) return false;
    }
  }
  return true;
}

}  // namespace hvd::ops
