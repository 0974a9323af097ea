#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/engine/operation.h"
#include "core/negotiation/process_sets.h"
#include "ops/cuda/stream.h"

namespace hvd::core {

/// A collective on tensors, as a caller asks for it. Several tensors make a group that completes as one.
struct Collective {
  Kind kind = Kind::kAllreduce;
  std::vector<Tensor> inputs;
  /// With none, a kind that keeps the shape works in place, and any other kind allocates its results. Only
  /// the root of a reduce or a gather uses its outputs.
  std::vector<Tensor> outputs;
  std::string name;
  int set = kGlobalSet;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1.0;
  double postscale = 1.0;
  /// The global rank of the root, of a send's destination or of a receive's source, which may be kAnySource.
  int root = 0;
  int tag = 0;
  /// For an alltoall and for a scatter's root: the rows for each member; none for equal parts.
  /// For a broadcast: of how many tensors each member is the root, by rank. The caller makes sure that all
  /// members pass the same, and that tensors which overlap have one root.
  std::optional<std::vector<int64_t>> splits;
  bool fusable = true;
  /// Lets ranks in join() take part in an allgather, with no rows.
  bool tolerates_join = false;
  /// Submits an all-reduce already detached; see Runtime::detach.
  bool detached = false;
  /// Lets an all-reduce hold both CPU and CUDA tensors, as a bucket of gradients may.
  bool mixes_devices = false;
  /// For an all-reduce: 16 bits for its CUDA tensors, or int8 for its CPU tensors.
  Compression compression = Compression::kNone;
  /// Unless all members pass the same, nothing runs, and all get a mismatch.
  std::vector<Term> terms;
  /// For CUDA tensors: the stream that produces them and takes the results, if not the caller's current one.
  std::optional<ops::cuda::Stream> stream;
  /// With int8: none, or one for each input, which carries its rounding errors over to the next call.
  std::vector<std::shared_ptr<ops::Residual>> residuals;
  /// None, or a name for each input, which then gets a row of its own in the timeline.
  std::vector<std::string> labels;
  /// If it is not decided by then, it fails, and so does all else on its process set. Zero stands for the
  /// limit of its group. A send or a receive counts only the time for which a caller waits.
  Duration time_limit{};
  /// The rules of torch.distributed. Tensors count as runs of elements, so shapes need not agree. The caller
  /// gives all outputs, so no sizes are exchanged. The call runs after the earlier ones of its set, and may
  /// use their results. A side that has a part for each member is one tensor that is cut up, by `splits` in
  /// elements or else evenly, or it is one tensor for each member. Only the root has that side of a gather or
  /// a scatter.
  bool flat = false;
  /// As `splits`, for the output of a flat alltoall.
  std::optional<std::vector<int64_t>> received_splits;
  /// The caller's GPU had no room for the outputs, so there are none. The call then fails on all members, who
  /// would otherwise wait for it.
  bool lacks_memory = false;

  template <class... Parts>
  [[noreturn]] void refuse(ErrorCode code, const Parts&... reason) const {
    fail(code, name_of(kind), name.empty() ? "" : cat(" '", name, "'"), ": ", reason...);
  }
};

/// Equal shares of `rows`, where the first members get one more if they do not divide.
std::vector<int64_t> share_rows(int64_t rows, int members);

/// Whether an asynchronous call copies its inputs at once, so that nothing the caller does later can reach
/// them. That is so for small inputs in host memory that are only read.
bool copies_inputs(const Collective& collective);
void copy_inputs(Operation& operation);

/// Checks all that one rank can check alone, and throws before anything is sent.
Handle prepare(Collective&& collective, const ProcessSet& set, int rank);

}  // namespace hvd::core
