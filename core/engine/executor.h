#pragma once

#include <span>

#include "core/engine/operation.h"
#include "core/negotiation/process_sets.h"
#include "ops/backend.h"
#include "ops/cpu/adasum.h"

namespace hvd::core {

/// A decided request, and this rank's data for it.
struct Task {
  const Decision* decision = nullptr;
  /// Null if this rank takes part with nothing: it adds the op's identity and drops the result.
  Operation* operation = nullptr;

  const Request& request() const { return *decision->key.request; }
  /// The layout in which a tensor of an all-reduce or a broadcast travels.
  const Shape& agreed_strides(size_t index) const {
    static const Shape kRowMajor;
    return decision->same_layout ? decision->key.request->tensors[index].strides : kRowMajor;
  }
};

/// A process set as one of its members sees it, or the two ranks of a send.
struct SetContext : ProcessSet {
  /// The set's id. That of a pair is negative.
  int id = 0;
  int rank = 0;  ///< This process's global rank.
  /// For CPU tensors, and for the row counts of all.
  std::unique_ptr<ops::Backend> backend;

  /// The same backend, with Adasum as its all-reduce. Members with the same `team` are averaged first.
  std::unique_ptr<ops::Backend> adasum(int team) const {
    return ops::cpu::make_adasum_backend(*backend, members.size(), members.position_of(rank), team);
  }
};

/// Where tasks run: a process set, with the memory and the backend of one device.
struct Target {
  const SetContext& set;
  const ops::Memory& memory;
  ops::Backend& backend;
  const Device device = memory.device();

  bool holds(const TensorSpec& spec) const { return spec.device == device; }
};

ops::Reduction reduction_for(const Request& request, DType dtype, const ProcessSet& set);

/// Runs one fused group of tasks: lays their tensors out flat, calls the backend and stores the results.
/// It takes the tensors that are on `memory`'s device, which is `backend`'s too, and leaves the others.
void execute(std::span<const Task> tasks, const SetContext& set, const ops::Memory& memory,
             ops::Backend& backend);

}  // namespace hvd::core
