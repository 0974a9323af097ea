#pragma once

#include <map>

#include "core/engine/executor.h"
#include "core/engine/streams.h"
#include "core/transport/transport.h"
#include "ops/nccl/communicator.h"

namespace hvd::core {

/// Queues the CUDA tensors of decided tasks on the rank's GPU, and owns each process set's communicator.
///
/// Only the coordinator's driver calls it. All sets share one stream, which is fed in the job's order, so
/// communicators cannot wait for each other. After any call has thrown, only `abort` is left.
class DeviceExecutor {
 public:
  /// `check` is called during long waits.
  DeviceExecutor(Streams& streams, Transport& transport, const Options& options, Check check);

  /// Does nothing if the tasks have no CUDA tensor.
  void run(std::span<const Task> tasks, const SetContext& set);

  /// Whether NCCL is in use. A kernel of its can then be left waiting, so `check_health` must be called
  /// regularly, even with no operation open.
  bool needs_watching() const { return needs_watching_; }
  /// Throws if NCCL has met an error.
  void check_health() const;

  /// Closes the communicators of the sets that this decision ends, once their work is complete.
  void apply(const Decision& decision);
  /// Ends all work on the GPU that waits for other ranks, so that the caller's streams can go on.
  void abort(const Error& reason);

 private:
  struct Route {
    RankSet members;
    /// Null where NCCL is not used.
    std::unique_ptr<ops::nccl::Communicator> communicator;
    std::unique_ptr<ops::Backend> backend;
    /// Adasum works in host memory. Null until it is needed.
    std::unique_ptr<ops::Backend> host_adasum;
    std::unique_ptr<ops::Backend> adasum;
  };

  ops::Backend& backend_for(const Request& request, const SetContext& set);
  std::unique_ptr<ops::Backend> make_inner_backend(Route& route, const SetContext& set);
  void close(Route& route);
  /// Calls `call`. If CUDA or NCCL fails in it, the error names a dead peer, or else this rank.
  template <class Call>
  void naming_culprit(const Call& call) const;

  Streams& streams_;
  Transport& transport_;
  const int rank_;
  const Options options_;
  const Check check_;
  std::map<int, Route> routes_;
  std::atomic<bool> needs_watching_ = false;
  bool has_warned_ = false;
};

}  // namespace hvd::core
