#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "core/engine/coordinator.h"
#include "core/rank_claim.h"

namespace hvd::core {

/// One rank's part in a job. It owns all state. Several may live in one process, but only one of them may
/// use MPI for its collectives. Thread-safe.
///
/// Every blocking call takes an `interrupt`, which is called now and then and may throw to give the wait up.
/// In a forked child only `placement` works, and destruction leaves the parent's runtime alone.
class Runtime {
 public:
  /// Blocks until all ranks have arrived.
  Runtime(const Launch& launch, const Options& options, const Check& interrupt = {});
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();  // NOLINT(bugprone-exception-escape)

  const Placement& placement() const { return placement_; }
  const Options& options() const { return options_; }
  /// Whether this process is a rank's child, which runs as a job of one rank.
  bool is_child() const { return launch_.is_child; }
  /// Whether a transfer of CPU tensors can run while this rank computes, without taking time from it.
  bool has_time_for_transfers() const { return !coordinator_->transport().takes_compute_time(); }
  Streams& streams() { return coordinator().streams(); }

  Handle submit(Collective&& collective, Schedule schedule = Schedule::kNow);
  /// Never blocks. Once it has said true, the name is free again.
  bool poll(Operation& operation);
  /// Frees the name, and throws the operation's error if it has one. With CUDA tensors it returns once the
  /// work is queued, and makes the caller's current stream wait for it.
  void wait(Operation& operation, const Check& interrupt = {});
  /// As `wait`, but throws after `timeout`. The operation then stays pending, and may be waited for again.
  void wait_for(Operation& operation, Duration timeout, const Check& interrupt = {});
  /// Calls `callback` once the operation is done or has failed: at once if it is, and else on the thread that
  /// completes it. The callback must not block, throw or call the runtime.
  void on_completion(Operation& operation, std::function<void()> callback);
  /// Gives up an all-reduce's result, and returns as soon as its tensors may be released. The request stays
  /// announced: if it has not run yet, this rank will add the op's identity. Any other kind is
  /// waited for.
  void detach(Operation& operation);

  /// Throws unless Adasum gives every rank the same weight on this set, for CPU or for CUDA tensors. Adapters
  /// call it before they submit. `submit` does not, since programs built for release 0.1.0 rely on that.
  void check_adasum(int set, Device device);

  void barrier(int set = kGlobalSet, const Check& interrupt = {});
  /// Throws on every member, naming the first difference, unless all pass the same terms. Returns a number
  /// that is the same on all of them and unique in the job.
  int64_t agree(std::string topic, std::vector<Term> terms, int set = kGlobalSet,
                const Check& interrupt = {});
  /// Serves the others' all-reduces until all ranks have called it. Returns the last one.
  int join(const Check& interrupt = {});
  uint64_t join_count();

  /// All ranks call these two, members or not.
  int add_process_set(const RankSet& members, const Check& interrupt = {});
  void remove_process_set(int set, const Check& interrupt = {});
  /// Adds a group (see ProcessSet), and returns its id. Only its members call this, all with the same `key`.
  /// `time_limit`, unless it is zero, holds for this call and for each operation of the group.
  int add_group(const std::string& key, std::vector<int> ranks, Duration time_limit,
                const Check& interrupt = {});
  /// Never blocks, and cannot fail. The group's operations that still need this rank fail, on all members.
  void remove_group(int set);
  /// Throws unless this rank is a member.
  RankSet members(int set);
  /// The same for any rank. None for a set that does not exist.
  std::optional<RankSet> find_members(int set) { return coordinator().pending().find_members(set); }

  /// Rank 0's calls start and end the trace for all ranks, and it alone writes. A start ends an earlier
  /// trace.
  void start_timeline(const std::string& path, bool mark_cycles = false);
  void stop_timeline();
  /// Whether `Collective::labels` are worth making.
  bool has_timeline() const { return coordinator_->monitor().timeline().is_on(); }

  /// Whether `unwrapped_check` is to be used, and the calling thread may wait for its GPU to read weights.
  bool checks_unwrapped_weights();
  /// `shutdown` logs the warning that no caller has taken from it.
  UnwrappedCheck& unwrapped_check() { return coordinator().monitor().unwrapped_check(); }
  /// A number that grows with each collective, and alike on ranks that make the same calls.
  uint64_t progress() { return coordinator().monitor().progress(); }

  /// False after `shutdown` or a failure, and in a forked child.
  bool is_running() const { return !is_forked() && coordinator_->pending().is_open(); }
  /// Sends this checksum of weights along when the rank leaves. If a rank that left earlier had another value
  /// for the same subject, this one warns. Nobody waits for anybody.
  void compare_on_leaving(Term weights) { coordinator().pending().add_to_departure(std::move(weights)); }
  /// Tells the other ranks, and fails what is pending. May be called twice.
  void shutdown();

 private:
  Coordinator& coordinator();
  bool is_forked() const;
  bool has_nccl();
  int64_t perform(Request request, const Check& interrupt, Duration time_limit = {});
  /// Calls `call`, and tells the launcher before an error about a lost peer goes on to the user.
  template <class Call>
  auto reporting_loss(const Call& call);

  RankClaim claim_;
  Launch launch_;
  const Options options_;
  const uint64_t forks_at_start_;
  Placement placement_;
  std::unique_ptr<Coordinator> coordinator_;
  std::once_flag looked_for_nccl_;
  bool has_nccl_ = false;
  std::atomic<bool> reported_loss_ = false;
  /// Whether the caller has got the error that ended the runtime.
  std::atomic<bool> reported_end_ = false;
  std::atomic<bool> reported_usage_ = false;
};

}  // namespace hvd::core
