#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "hvdcpp/errors.h"
#include "hvdcpp/types.h"

namespace hvd {

namespace detail {
class Session;
}

/// An MPI_Comm of Open MPI or of the MPICH ABI, held without <mpi.h>.
class MpiComm {
 public:
  template <class Handle>
  requires std::is_pointer_v<Handle> || std::is_same_v<Handle, int> MpiComm(Handle comm) {
    if constexpr (std::is_pointer_v<Handle>) {
      bits_ = reinterpret_cast<uintptr_t>(comm);
    } else {
      bits_ = static_cast<unsigned>(comm);
    }
  }

  uintptr_t bits() const { return bits_; }

 private:
  uintptr_t bits_;
};

using Seconds = std::chrono::duration<double>;

// The empty braces let callers leave fields out without a warning from -Wextra.

/// How a Runtime starts. An optional field that is not set comes from the variable that is named here.
struct Options {
  /// The job shrinks to the application's communicator, whose members all pass it. The runtime works on a
  /// duplicate. MPI must have been initialised with MPI_THREAD_MULTIPLE.
  std::optional<MpiComm> comm{};
  /// In place of `comm`: the job shrinks to these ranks, which are numbered anew in this order.
  std::vector<int> ranks{};
  /// Process sets to add at the start, the same on all ranks. `Runtime::initial_process_sets` returns them.
  std::vector<std::vector<int>> process_sets{};

  // Start of what tools/settings.py writes.
  /// HVDCPP_BACKEND: what carries CPU tensors. `auto` uses shared memory within a host and MPI between hosts.
  /// `shm` uses only shared memory, so the job must be on one host. `mpi` uses MPI within a host too. `ccl`
  /// uses oneCCL, and is the default if `HOROVOD_CPU_OPERATIONS` is `CCL`.
  std::optional<Backend> backend{};
  /// HOROVOD_FUSION_THRESHOLD, in bytes: the size of the largest fused operation; 0 turns fusion off. Tensor
  /// fusion combines small tensors that are ready at the same time into one operation. A value below 25 MiB
  /// also limits the buckets in which an optimizer sends its gradients. It must be the same on all ranks.
  std::optional<size_t> fusion_threshold{};
  /// HOROVOD_CACHE_CAPACITY: how many requests a rank remembers; 0 turns the cache off. Before a collective
  /// runs, each rank announces its name, shape and dtype to the others. If the same request is in the cache,
  /// the rank sends only a number.
  std::optional<size_t> cache_capacity{};
  /// HVDCPP_REDUCE_THREADS: how many cores one large reduction may use; 0 is the rank's share of the host. At
  /// most 8 are used, and more than one needs oneTBB.
  std::optional<int> reduce_threads{};
  /// HVDCPP_NCCL_LIBRARY: the path of the NCCL library. By default it is the copy that the process has
  /// loaded, such as torch's, or else the system's.
  std::optional<std::string> nccl_library{};
  /// HOROVOD_START_TIMEOUT: how long the ranks may take to start and meet. The ranks meet in `hvd.init()`, so
  /// raise it if some take long to get there. The default grows by a second for each further host, up to 600.
  /// A value of 0 does not lift the limit, so the flag refuses it.
  std::optional<Seconds> start_timeout{};
  /// HOROVOD_STALL_CHECK_TIME_SECONDS: warn when a rank keeps others waiting this long; 0 is never. A stall
  /// is a collective that some ranks have called and others have not. The warning names the missing ranks,
  /// and repeats at this interval.
  std::optional<Seconds> stall_warning{};
  /// HOROVOD_STALL_SHUTDOWN_TIME_SECONDS: fail when a rank keeps others waiting this long; 0 is never. Raise
  /// it if one rank works alone for longer, as in a long evaluation. In C++, the error is a `StallError`.
  std::optional<Seconds> stall_shutdown{};
  /// HVDCPP_CHECK_DEADLOCK: fail at once when all ranks wait for different things. Such ranks have called
  /// different collectives, and none of them could go on. In C++, the error is a `DeadlockError`.
  std::optional<bool> check_deadlock{};
  /// HVDCPP_CHECK_REPLICAS: what happens when the ranks' weights differ. In data-parallel training all ranks
  /// must hold the same weights, so a wrapped optimizer compares checksums of them from time to time. Under
  /// `--as-horovod` the default is `warn`.
  std::optional<ReplicaCheck> replica_check{};
  /// HOROVOD_TIMELINE: the file for a trace that Perfetto opens. Rank 0 writes a timeline of all ranks'
  /// collectives there, from the start of the job.
  std::optional<std::string> timeline{};
  /// HOROVOD_LOG_LEVEL: the lowest level that is logged.
  std::optional<LogLevel> log_level{};
  // End of what tools/settings.py writes.

  /// Receives the runtime's messages, in place of the standard error. It may be called on any thread, and
  /// must not call the runtime. What it throws is dropped.
  std::function<void(LogLevel, std::string_view)> log{};
  /// Called now and then on a thread that waits. If it throws, this rank leaves the job and the exception
  /// reaches the caller. That is how a flag from the application's own signal handler ends a wait.
  std::function<void()> interrupt{};
  /// The stream of the calling thread, which CUDA tensors are ready on and which waits for the results. By
  /// default it is the default stream, or LibTorch's current one once <hvdcpp/torch.h> has been used.
  std::function<CudaStream(int gpu)> current_stream{};
  /// Gives device memory for results and buffers, or throws if there is none. It is called on any thread, and
  /// must not call the runtime. The memory is for work on `stream`, and the pointer's deleter must free it in
  /// that stream's order, as cudaFreeAsync does. By default the runtime has a pool of its own, or uses
  /// LibTorch's allocator once <hvdcpp/torch.h> has been used.
  std::function<std::shared_ptr<void>(size_t bytes, int gpu, CudaStream stream)> allocate_on_gpu{};
};

/// Ranks that run collectives among themselves. `Runtime::add_process_set` and `add_group` make one.
class ProcessSet {
 public:
  /// The members' global ranks: in rising order or, for a group, as they were listed.
  const std::vector<int>& ranks() const { return *ranks_; }
  int size() const { return static_cast<int>(ranks_->size()); }
  /// Whether this process is a member.
  bool included() const { return position_ < size(); }

  /// This process's position among the members.
  int rank() const {
    if (included()) return position_;
    throw InvalidArgumentError("this rank is not a member of the process set. Ask included() first.");
  }

 private:
  friend class detail::Session;

  ProcessSet(std::weak_ptr<const detail::Session> session, int id, bool is_group, std::vector<int> ranks,
             int own_rank)
      : session_(std::move(session)),
        id_(id),
        is_group_(is_group),
        position_(static_cast<int>(std::find(ranks.begin(), ranks.end(), own_rank) - ranks.begin())),
        ranks_(std::make_shared<const std::vector<int>>(std::move(ranks))) {}

  std::weak_ptr<const detail::Session> session_;
  int id_;
  bool is_group_;
  int position_;
  std::shared_ptr<const std::vector<int>> ranks_;
};

/// For a collective that only moves data.
struct CallOptions {
  /// Ranks match calls by name, in any order. Unnamed calls match by their order within the process set.
  std::string name{};
  /// By default all ranks.
  std::optional<ProcessSet> process_set{};
};

/// For a send or a receive.
struct MessageOptions {
  /// Not negative. Between two ranks, messages with one tag arrive in the order in which they were sent.
  int tag = 0;
  /// By default all ranks. A message is received only in the set in which it was sent.
  std::optional<ProcessSet> process_set{};
};

/// For an all-reduce, a reduce or a reduce-scatter.
struct ReduceOptions {
  Op op = Op::kAverage;
  /// Each rank's input is multiplied by the first, and the result by the second.
  double prescale = 1;
  double postscale = 1;
  std::string name{};
  std::optional<ProcessSet> process_set{};
};

}  // namespace hvd
