#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <unordered_set>

#include "hvdcpp/torch/detail/hooks.h"

/// Tells master copies from parameters that have really been replaced.
///
/// Mixed-precision code puts copies of the weights into the optimizer's groups. Autograd goes on writing the
/// gradients of the originals, so those must still be reduced.
namespace hvd::detail {

using Groups = std::vector<Tensors>;

/// Tensors by their identity.
class TensorSet {
 public:
  explicit TensorSet(const Groups& groups) {
    for (const Tensors& group : groups) {
      for (const at::Tensor& tensor : group) keys_.insert(tensor.unsafeGetTensorImpl());
    }
  }

  bool contains(const at::Tensor& tensor) const { return keys_.contains(tensor.unsafeGetTensorImpl()); }
  Tensors lacking(Tensors tensors) const {
    std::erase_if(tensors, [this](const at::Tensor& tensor) { return contains(tensor); });
    return tensors;
  }

 private:
  std::unordered_set<const c10::TensorImpl*> keys_;
};

/// Parameters of one group that have given way to others with as many elements.
struct Replacement {
  Tensors originals;
  Tensors copies;
};
using Replacements = std::vector<Replacement>;

inline int64_t count_elements(const Tensors& tensors) {
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors) count += tensor.numel();
  return count;
}

/// Whether the backward pass that this thread runs will reach one of these parameters.
inline bool is_any_reached(const Tensors& parameters) {
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  return nodes != nullptr && std::any_of(parameters.begin(), parameters.end(), [&](const at::Tensor& tensor) {
           return nodes->contains(torch::autograd::impl::try_get_grad_accumulator(tensor).get());
         });
}

inline Replacements find_replacements(const Groups& old, const Groups& groups, const Replacements& known) {
  const TensorSet before(old);
  const TensorSet now(groups);
  Replacements found;
  for (size_t i = 0; i < std::min(old.size(), groups.size()); ++i) {
    Replacement candidate{now.lacking(old[i]), before.lacking(groups[i])};
    if (candidate.originals.empty() || candidate.copies.empty()) continue;
    if (count_elements(candidate.originals) != count_elements(candidate.copies)) continue;
    // Fresh master copies may have taken the place of earlier ones.
    const auto earlier = std::find_if(known.begin(), known.end(), [&](const Replacement& replacement) {
      return replacement.copies[0].is_same(candidate.originals[0]);
    });
    if (earlier != known.end()) candidate.originals = now.lacking(earlier->originals);
    found.push_back(std::move(candidate));
  }
  return found;
}

/// All members call it together. `allreduce_max` works in place on a CPU tensor.
inline Replacements find_master_copies(const Groups& old, const Groups& groups, Replacements known,
                                       const std::function<void(const at::Tensor&)>& allreduce_max) {
  const Replacements candidates = find_replacements(old, groups, known);
  const TensorSet now(groups);
  std::erase_if(known, [&](const Replacement& earlier) { return !now.lacking(earlier.copies).empty(); });
  if (candidates.empty()) return known;

  // The first flag says whether any originals are in use, and the others whether autograd reaches the copies.
  const at::Tensor flags = at::empty({std::ssize(candidates) + 1}, at::dtype(at::kBool)).zero_();
  bool* const is_used = flags.data_ptr<bool>();
  const auto has_gradient = [](const at::Tensor& copy) { return copy.grad().defined(); };
  for (size_t i = 0; i < candidates.size(); ++i) {
    const auto& [originals, copies] = candidates[i];
    is_used[0] |= is_in_backward() ? is_any_reached(originals)
                                   : std::any_of(copies.begin(), copies.end(), has_gradient);
    is_used[i + 1] = is_any_reached(copies);
  }
  // Ranks may differ in what their passes reach, and must come to one answer.
  allreduce_max(flags);
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (is_used[0] && !is_used[i + 1]) known.push_back(candidates[i]);
  }
  return known;
}

}  // namespace hvd::detail
