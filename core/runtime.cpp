#include "core/runtime.h"

#include <pthread.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstdlib>

#include "core/pmi/admission.h"

namespace hvd::core {
namespace {

/// How many forks lie between the first caller's process and this one. Cheaper to ask than getpid().
uint64_t fork_depth() {
  static std::atomic<uint64_t> depth = 0;
  [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth.load(std::memory_order_relaxed);
}

/// A program whose last collectives were aborted makes no further call that could raise. It must not pass for
/// a success, since it may have saved their results.
void fail_at_exit(int rank, const Options& options) {
  options.say(LogLevel::kError, cat("rank ", rank,
                                    " has gone on after its collectives on the GPU were aborted. Do not "
                                    "trust what it has computed or saved since.",
                                    options.may_exit ? " Its exit code will be 1." : ""));
  if (!options.may_exit) return;
  static const pid_t kProcess = getpid();
  std::atexit([] {
    if (getpid() != kProcess) return;
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace

template <class Call>
auto Runtime::reporting_loss(const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    if (error.peer() >= 0 && !reported_loss_.exchange(true)) launch_.report_culprit(error);
    if (coordinator_ && coordinator_->is_closed()) reported_end_ = true;
    throw;
  }
}

Runtime::Runtime(const Launch& launch, const Options& options, const Check& interrupt)
    : claim_(launch, options, interrupt),
      launch_(claim_.launch()),
      options_(options),
      forks_at_start_(fork_depth()) {
  launch_.report("arrived");
  std::unique_ptr<Transport> transport;
  try {
    transport = reporting_loss([&] { return connect(launch_, options, interrupt); });
  } catch (const pmi::ChildOfRank&) {
    claim_.become_child(options);
    launch_ = claim_.launch();
    transport = connect(launch_, options, interrupt);
  }
  coordinator_ = std::make_unique<Coordinator>(std::move(transport), options);
  placement_ = coordinator_->placement();
  agree("init()",
        {{"HOROVOD_FUSION_THRESHOLD", cat(options.fusion_threshold)},
         {"HVDCPP_CHECK_REPLICAS", cat(name_of(options.replica_check))}},
        kGlobalSet, interrupt);
  claim_.on_started();
  coordinator_->monitor().usage().restart();
  // A child would overwrite its job's trace.
  if (!options.timeline.empty() && !is_child()) {
    start_timeline(options.timeline, options.timeline_marks_cycles);
  }
  options.say(LogLevel::kInfo,
              cat("rank ", placement_.rank, " of ", placement_.size, " is ready, with ",
                  placement_.local_size, " on its host; started by ", name_of(launch_.launcher)));
}

// NOLINTNEXTLINE(bugprone-exception-escape): a running thread must not outlive it.
Runtime::~Runtime() {
  // The child has neither the threads nor the shared memory, and a lock may be held for good.
  if (is_forked())
    static_cast<void>(coordinator_.release());
  else
    shutdown();
}

bool Runtime::is_forked() const { return fork_depth() != forks_at_start_; }

Coordinator& Runtime::coordinator() {
  if (!is_forked()) return *coordinator_;
  fail(ErrorCode::kNotRunning,
       "this process was forked from a rank, as data-loading workers are, and cannot take part in "
       "collectives. "
       "Call them in the rank's main process.");
}

Handle Runtime::submit(Collective&& collective, Schedule schedule) {
  return reporting_loss([&] { return coordinator().submit(std::move(collective), schedule); });
}

bool Runtime::poll(Operation& operation) {
  Coordinator& owner = coordinator();
  if (!operation.is_done()) return false;
  owner.pending().release(operation);
  return true;
}

void Runtime::wait(Operation& operation, const Check& interrupt) {
  Coordinator& owner = coordinator();
  const Clock::time_point since = options_.report ? Clock::now() : Clock::time_point();
  try {
    owner.wait(operation, interrupt);
  } catch (...) {
    owner.pending().release(operation);
    throw;
  }
  owner.pending().release(operation);
  if (options_.report) owner.monitor().usage().add_wait(operation, since);
  if (operation.error) reporting_loss([&] { throw Error(*operation.error); });
  if (operation.events) owner.streams().hand_over(operation);
}

void Runtime::wait_for(Operation& operation, Duration timeout, const Check& interrupt) {
  if (coordinator().wait_for(operation, timeout, interrupt)) return wait(operation, interrupt);
  fail(ErrorCode::kTimeout, operation.key.label(), ": Timed out after ", in_seconds(timeout),
       ". It is still pending, so it can be waited for again.");
}

void Runtime::on_completion(Operation& operation, std::function<void()> callback) {
  coordinator().pending().on_completion(operation, std::move(callback));
}

void Runtime::detach(Operation& operation) {
  if (is_forked()) return;
  auto state = Operation::State::kPending;
  const bool has_identity = operation.key.request->kind == Kind::kAllreduce;
  if (!has_identity || (!operation.state.compare_exchange_strong(state, Operation::State::kDetached) &&
                        state == Operation::State::kRunning)) {
    coordinator_->wait(operation, {});
  }
  coordinator_->pending().release(operation);
  Streams::release_to_producer(operation);
}

bool Runtime::has_nccl() {
  std::call_once(looked_for_nccl_, [&] {
    try {
      has_nccl_ = ops::nccl::Api(options_.nccl_library).version > 0;
    } catch (const Error&) {  // CUDA tensors then travel as those on the CPU do.
    }
  });
  return has_nccl_;
}

void Runtime::check_adasum(int set, Device device) {
  if (set != kGlobalSet) {
    fail(ErrorCode::kUnsupported, "Adasum does not support non-global process sets. Use op=Average there.");
  }
  // With NCCL, the ranks of each host are averaged first, and Adasum combines the hosts.
  const bool by_host = device == Device::kCuda && has_nccl();
  if (by_host && !placement_.is_homogeneous) {
    fail(ErrorCode::kUnsupported,
         "Running GPU Adasum on a heterogeneous cluster is not supported. Start equally many ranks on every "
         "host, or use op=Average.");
  }
  const auto count = static_cast<unsigned>(by_host ? placement_.cross_size : placement_.size);
  if (std::has_single_bit(count)) return;
  const char* units = by_host ? "hosts" : "ranks";
  fail(ErrorCode::kUnsupported, "Running Adasum with non-power of 2 ", units,
       " is not supported, and this job has ", count, ". Use op=Average, or ", std::bit_floor(count), " ",
       units, ".");
}

int64_t Runtime::perform(Request request, const Check& interrupt, Duration time_limit) {
  const Handle operation =
      reporting_loss([&] { return coordinator().submit(std::move(request), time_limit); });
  wait(*operation, interrupt);
  return operation->value;
}

void Runtime::barrier(int set, const Check& interrupt) {
  perform({.kind = Kind::kBarrier, .set = set, .joinable = true}, interrupt);
}

int64_t Runtime::agree(std::string topic, std::vector<Term> terms, int set, const Check& interrupt) {
  return perform({.kind = Kind::kAgreement,
                  .set = set,
                  .name = std::move(topic),
                  .terms = std::move(terms),
                  .joinable = true},
                 interrupt);
}

int Runtime::join(const Check& interrupt) {
  return static_cast<int>(perform({.kind = Kind::kJoin}, interrupt));
}

uint64_t Runtime::join_count() { return coordinator().pending().join_count(); }

int Runtime::add_process_set(const RankSet& members, const Check& interrupt) {
  if (members.empty() || !members.without(RankSet::range(0, placement_.size)).empty()) {
    fail(ErrorCode::kInvalidArgument, "a process set needs one or more ranks from 0 to ", placement_.size - 1,
         ", but this one has ", members.to_string(), ".");
  }
  return static_cast<int>(perform({.kind = Kind::kAddSet, .members = members}, interrupt));
}

void Runtime::remove_process_set(int set, const Check& interrupt) {
  if (!find_members(set) || set == kGlobalSet)
    fail(ErrorCode::kInvalidArgument, "only a process set that was added can be removed.");
  perform({.kind = Kind::kRemoveSet, .target = set}, interrupt);
}

int Runtime::add_group(const std::string& key, std::vector<int> ranks, Duration time_limit,
                       const Check& interrupt) {
  const bool are_ranks =
      std::ranges::all_of(ranks, [&](int rank) { return rank >= 0 && rank < placement_.size; });
  const RankSet members = are_ranks ? RankSet(ranks) : RankSet();
  if (!members.contains(placement_.rank) || members.size() != std::ssize(ranks)) {
    fail(ErrorCode::kInvalidArgument, "a group needs different ranks from 0 to ", placement_.size - 1,
         ", and only they make it. But rank ", placement_.rank, " has passed ", bracketed(ranks), ".");
  }
  // Groups with different members may have one key, and be made at the same time.
  Request request{.kind = Kind::kAddGroup,
                  .name = cat(key, " of ", members.to_string()),
                  .members = members,
                  .order = std::move(ranks)};
  const auto set = static_cast<int>(perform(std::move(request), interrupt, time_limit));
  coordinator().pending().set_time_limit(set, time_limit);
  return set;
}

void Runtime::remove_group(int set) {
  if (set != kGlobalSet && !is_forked()) coordinator_->leave_group(set);
}

RankSet Runtime::members(int set) {
  return reporting_loss([&] { return coordinator().pending().members(set); });
}

void Runtime::start_timeline(const std::string& path, bool mark_cycles) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    fail(ErrorCode::kInvalidArgument, "start_timeline: the path is empty or holds a null byte. Name a file.");
  }
  stop_timeline();
  coordinator().monitor().timeline().start(path, mark_cycles);
}

void Runtime::stop_timeline() {
  Coordinator& owner = coordinator();
  owner.monitor().timeline().stop(owner.pending().present());
}

bool Runtime::checks_unwrapped_weights() {
  if (is_forked() || placement_.size == 1 || options_.replica_check == ReplicaCheck::kOff) return false;
  try {
    return !streams().has_gpu() || !streams().gpu()->is_capturing(streams().current());
  } catch (const Error&) {  // A GPU that has failed is for the next collective to report.
    return false;
  }
}

void Runtime::shutdown() {
  if (is_forked()) return;
  if (options_.report && !reported_usage_.exchange(true)) {
    launch_.report("usage", coordinator_->monitor().usage().summary());
  }
  coordinator_->shutdown();
  claim_.release();
  if (coordinator_->has_lost_gpu_results() && !reported_end_.exchange(true))
    fail_at_exit(placement_.rank, options_);
  if (const std::string warning = unwrapped_check().take_warning(); !warning.empty()) options_.warn(warning);
}

}  // namespace hvd::core
