#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/engine/operation.h"

namespace hvd::core {

/// A collective on tensors, as a caller asks for it. Several tensors make a group that completes as one.
struct Collective {
  Kind kind = Kind::kAllreduce;
  std::vector<Tensor> inputs;
  /// For an all-reduce or a broadcast; none to work in place. The other kinds allocate their results.
  std::vector<Tensor> outputs;
  std::string name;
  int set = kGlobalSet;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1.0;
  double postscale = 1.0;
  /// A global rank.
  int root = 0;
  /// For an alltoall: the rows for each member; none for equal parts.
  std::optional<std::vector<int64_t>> splits;
  bool fusable = true;
  /// Lets ranks in join() take part in an allgather, with no rows.
  bool tolerates_join = false;
  /// Submits an all-reduce already detached; see Runtime::detach.
  bool detached = false;
  /// Lets an all-reduce hold both CPU and CUDA tensors, as a bucket of gradients may.
  bool mixes_devices = false;
  /// For the CUDA tensors of an all-reduce.
  Compression compression = Compression::kNone;
  /// None, or a name for each input, which then gets a row of its own in the timeline.
  std::vector<std::string> labels;
};

/// Whether an asynchronous call copies its inputs at once, so that nothing the caller does later can reach
/// them. That is so for small inputs in host memory that are only read.
bool copies_inputs(const Collective& collective);
void copy_inputs(Operation& operation);

/// Checks all that one rank can check alone, and throws before anything is sent.
Handle prepare(Collective collective, const RankSet& members);

}  // namespace hvd::core
