#pragma once

#include <map>

#include "core/engine/device_queue.h"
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
  /// The driver calls `check` during long waits. While it is blocked in CUDA or NCCL, another thread calls
  /// `check_in_background` in its place.
  DeviceExecutor(Streams& streams, Transport& transport, const Options& options, Check check,
                 Check check_in_background);

  /// Does nothing if the tasks have no CUDA tensor.
  void run(std::span<const Task> tasks, const SetContext& set);

  /// Whether NCCL is in use. A kernel of its can then be left waiting, so `check_health` must be called
  /// regularly, even with no operation open.
  bool needs_watching() const { return needs_watching_; }
  /// Throws if NCCL has met an error. It also keeps the queue up to date.
  void check_health();
  DeviceQueue& queue() { return queue_; }

  /// Whether an abort has left the results of collectives undefined.
  bool has_lost_results() const { return has_lost_results_; }
  bool has_gpu() const { return streams_.has_gpu(); }
  /// When the GPU last ended a collective, or NCCL a communicator.
  Clock::time_point last_progress() const { return std::max(queue_.last_progress(), last_closed_); }

  /// Closes the communicators of the sets that this decision ends, once their work is complete.
  void apply(const Decision& decision);
  /// Ends all work on the GPU that waits for other ranks, so that the caller's streams can go on. If a
  /// collective still hangs after that, it ends the process.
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

  void end_spill(const ops::cuda::Gpu& gpu, std::span<const Task> tasks);
  ops::Backend& backend_for(const Request& request, const SetContext& set);
  std::unique_ptr<ops::Backend> make_inner_backend(Route& route, const SetContext& set);
  void close(const std::vector<int>& sets);
  /// Waits until NCCL has freed these sets' communicators or `deadline` has passed, and drops their routes.
  void drop(const std::vector<int>& sets, Clock::time_point deadline, const Check& check);
  void check_while_blocked();
  void start_aborts();
  void warn_of_abort();
  void free_gpu(const Error& reason);
  void end_process(const char* cause);
  /// Calls `call`. If CUDA or NCCL fails in it, the error names a dead peer, or else this rank.
  template <class Call>
  void naming_culprit(const Call& call);

  Streams& streams_;
  Transport& transport_;
  const int rank_;
  const Options options_;
  const Check check_;
  const Check check_in_background_;
  const Check check_peers_ = [this] { transport_.check_peers(); };
  std::map<int, Route> routes_;
  DeviceQueue queue_;
  ops::cuda::Caller caller_;
  Clock::time_point next_update_;
  Clock::time_point last_closed_;
  /// Why the communicators are aborted, and until when the GPU may take to come free.
  std::optional<Error> failure_;
  Clock::time_point abort_deadline_;
  std::atomic<bool> needs_watching_ = false;
  bool has_warned_ = false;
  bool has_lost_results_ = false;
  bool has_warned_of_spill_ = false;
  bool has_given_up_ = false;
  bool is_launching_ = false;
  /// Whether the watch's thread is the one that calls.
  bool is_blocked_ = false;
  ops::cuda::CallWatch watch_{[this] { check_while_blocked(); }};
};

}  // namespace hvd::core
