#include "core/engine/device_executor.h"

#include <algorithm>
#include <cstdlib>

#include "ops/cpu/adasum.h"
#include "ops/cuda/fallback_backends.h"
#include "ops/cuda/gpu_memory.h"
#include "ops/cuda/nvtx.h"
#include "ops/cuda/packing_backend.h"
#include "ops/cuda/polling.h"
#include "ops/nccl/nccl_backend.h"
#include "ops/nccl/vote.h"

namespace hvd::core {
namespace {

using namespace std::chrono_literals;
using ops::cuda::CallWatch;
using ops::cuda::with_deadline;

/// NCCL takes up to half a second to stop a communicator's threads, and more to free large buffers.
constexpr Duration kTeardownPatience = 30s;
/// After an abort, only the caller's own kernels should still delay the runtime's stream.
constexpr Duration kAbortPatience = 10s;

bool has_cuda_tensors(const Task& task) { return task.decision->key.request->uses(Device::kCuda); }

std::string describe(std::span<const Task> tasks) {
  const std::string first = cat("hvdcpp ", tasks[0].decision->key.label());
  return tasks.size() == 1 ? first : cat(first, " and ", tasks.size() - 1, " more");
}

}  // namespace

DeviceExecutor::DeviceExecutor(Streams& streams, Transport& transport, const Options& options, Check check,
                               Check check_in_background)
    : streams_(streams),
      transport_(transport),
      rank_(transport.placement().rank),
      options_(options),
      check_(std::move(check)),
      check_in_background_(std::move(check_in_background)) {}

template <class Call>
void DeviceExecutor::naming_culprit(const Call& call) {
  try {
    const CallWatch::Watched watched(watch_);
    call();
    if (failure_) throw Error(*failure_);
  } catch (const Error& error) {
    if (failure_) throw Error(*failure_);  // A call that was aborted fails with an error of no meaning.
    if (error.code() != ErrorCode::kSystem) throw;
    transport_.check_peers();  // NCCL's errors name no rank, and often only follow from a death.
    const std::string who = cat("on rank ", rank_, ", ");
    if (std::string_view(error.what()).find(who) != std::string_view::npos) throw;
    throw Error::shutdown(ErrorCode::kSystem, cat(who, error.what(), "."));
  }
}

void DeviceExecutor::run(std::span<const Task> tasks, const SetContext& set) {
  if (std::ranges::none_of(tasks, has_cuda_tensors)) return;
  check_health();
  is_launching_ = true;
  naming_culprit([&] {
    const ops::cuda::NvtxRange range([&] { return describe(tasks); });
    const ops::cuda::SharedGpu& gpu = streams_.gpu();
    ops::Backend& backend = backend_for(*tasks[0].decision->key.request, set);
    std::vector<StreamEvents*> all_events;
    for (const Task& task : tasks) {
      if (task.operation != nullptr && task.operation->events)
        all_events.push_back(task.operation->events.get());
    }
    for (const StreamEvents* events : all_events) events->ready->hold_back(gpu->stream());
    caller_ = {.stream = all_events.empty() ? nullptr : all_events[0]->producer};
    gpu->set_caller(caller_);
    execute(tasks, set, ops::cuda::GpuMemory(gpu), backend);
    const auto finished = std::make_shared<const ops::cuda::Event>(gpu, gpu->stream());
    for (StreamEvents* events : all_events) events->finished = finished;
    if (routes_.at(set.id).communicator) queue_.add(tasks, set, std::move(caller_.awaited), finished);
    if (gpu->has_spilled()) end_spill(*gpu, tasks);
  });
  is_launching_ = false;
}

void DeviceExecutor::end_spill(const ops::cuda::Gpu& gpu, std::span<const Task> tasks) {
  if (!std::exchange(has_warned_of_spill_, true)) {
    options_.warn(cat("rank ", rank_, "'s GPU has no room for the buffers of ",
                      tasks[0].decision->key.label(),
                      ", so they are in host memory, which is slow. Leave more of the GPU's memory free."));
  }
  gpu.free_spilled(check_);
}

ops::Backend& DeviceExecutor::backend_for(const Request& request, const SetContext& set) {
  Route& route = routes_[set.id];
  if (!route.backend) {
    route.members = set.members;
    route.backend = ops::cuda::make_packing_backend(streams_.gpu(), make_inner_backend(route, set));
  }
  if (request.op != ReduceOp::kAdasum || request.kind != Kind::kAllreduce) return *route.backend;
  if (!route.adasum) {
    // Scripts scale their learning rate for what Horovod does with NCCL: it averages the ranks of a host.
    const int team = route.communicator ? transport_.placement().cross_rank : rank_;
    route.host_adasum = set.adasum(team);
    route.adasum = ops::cuda::make_staging_backend(streams_.gpu(), *route.host_adasum, check_);
  }
  return *route.adasum;
}

std::unique_ptr<ops::Backend> DeviceExecutor::make_inner_backend(Route& route, const SetContext& set) {
  const ops::cuda::SharedGpu& gpu = streams_.gpu();
  if (set.members.size() == 1) return ops::cuda::make_copy_backend(gpu);
  auto through_host = ops::cuda::make_staging_backend(gpu, *set.backend, check_);
  auto verdict = ops::nccl::vote(options_.nccl_library, *gpu, *set.backend, set.members, rank_);
  if (!verdict.api) {
    if (!std::exchange(has_warned_, true) && rank_ == set.members.first()) {
      options_.warn(cat("CUDA tensors travel through host memory, which is slow: ", verdict.obstacle));
    }
    return through_host;
  }
  route.communicator = std::make_unique<ops::nccl::Communicator>(
      std::move(*verdict.api), gpu, set.members.size(), set.members.position_of(rank_), check_);
  watch_.start();
  route.communicator->connect(verdict.id);
  needs_watching_ = true;
  return ops::nccl::make_backend(*route.communicator, std::move(through_host));
}

void DeviceExecutor::check_health() {
  if (routes_.empty()) return;
  naming_culprit([&] {
    for (const auto& [set, route] : routes_) {
      if (route.communicator) route.communicator->check_health();
    }
    const Clock::time_point now = Clock::now();
    if (is_blocked_ || now < next_update_) return;
    next_update_ = now + kCheckInterval / 2;
    queue_.update(check_peers_);
  });
}

void DeviceExecutor::check_while_blocked() {
  if (failure_) {
    start_aborts();
    if (Clock::now() > abort_deadline_) end_process("a call of CUDA or NCCL still blocks");
    return;
  }
  if (is_launching_) queue_.mark_outdated();
  is_blocked_ = true;
  try {
    check_in_background_();
  } catch (const Error& error) {
    failure_ = error;
    abort_deadline_ = Clock::now() + kAbortPatience;
    warn_of_abort();
    start_aborts();
  }
  is_blocked_ = false;
}

// Closing a communicator may wait for its other members, so all of them close it at the same decision.
void DeviceExecutor::apply(const Decision& decision) {
  const Request& request = *decision.key.request;
  std::vector<int> ended;
  for (const auto& [set, route] : routes_) {
    const bool is_removed =
        (request.kind == Kind::kRemoveSet && decision.objection.empty() && request.target == set) ||
        (request.kind == Kind::kLeaveGroup && request.set == set);
    const bool is_left =
        request.kind == Kind::kLeave && route.members.contains(static_cast<int>(decision.value));
    if (is_removed || is_left) ended.push_back(set);
  }
  if (!ended.empty()) close(ended);
}

void DeviceExecutor::close(const std::vector<int>& sets) {
  naming_culprit([&] {
    streams_.gpu()->drain(check_);  // The stall limits apply, however far the GPU is behind.
    queue_.update(check_peers_);
  });
  for (const int set : sets) {
    if (const auto& communicator = routes_.at(set).communicator) communicator->close();
  }
  // The job's work is done, so no time limit of the user's applies. But other ranks' messages must get
  // through.
  drop(sets, Clock::now() + kTeardownPatience, check_peers_);
  last_closed_ = Clock::now();
}

void DeviceExecutor::drop(const std::vector<int>& sets, Clock::time_point deadline, const Check& check) {
  const auto has_ended = [this](int set) {
    const auto& communicator = routes_.at(set).communicator;
    return !communicator || communicator->has_ended();
  };
  ops::cuda::poll_until([&] { return std::ranges::all_of(sets, has_ended) || Clock::now() > deadline; },
                        check);
  for (const int set : sets) {
    if (!has_ended(set)) {
      options_.warn(cat("rank ", rank_, " goes on without waiting for NCCL to free its communicator of ",
                        routes_.at(set).members.to_string(), ". That GPU memory may stay in use."));
      std::ignore = routes_.at(set).communicator.release();  // Its thread is still in NCCL.
    }
    routes_.erase(set);
  }
}

// An abort may wait for the device, on which another communicator's kernel can be stuck. So all aborts are
// started before any is waited for.
void DeviceExecutor::start_aborts() {
  for (auto& [set, route] : routes_) {
    if (route.communicator) route.communicator->abort();
  }
}

// A wait for CUDA tensors returns once the work is queued, so there may be no call left to raise the error
// in.
void DeviceExecutor::warn_of_abort() {
  has_lost_results_ = true;
  options_.warn(cat("rank ", rank_, " gives up the collectives on its GPU, whose results are now undefined: ",
                    failure_->what()));
}

void DeviceExecutor::abort(const Error& reason) {
  needs_watching_ = false;
  if (!routes_.empty()) {
    free_gpu(reason);
    std::vector<int> sets;
    sets.reserve(routes_.size());
    for (const auto& [set, route] : routes_) sets.push_back(set);
    drop(sets, abort_deadline_, [] {});
  }
  queue_.clear();
  watch_.stop();
}

void DeviceExecutor::free_gpu(const Error& reason) {
  const ops::cuda::Gpu& gpu = *streams_.gpu();
  const CallWatch::Watched watched(watch_);
  abort_deadline_ = Clock::now() + kAbortPatience;
  if (!failure_) {
    failure_ = reason;
    try {
      if (!queue_.empty() || !gpu.is_idle()) warn_of_abort();
    } catch (const Error&) {  // A GPU that has failed was not idle.
      warn_of_abort();
    }
  }
  start_aborts();
  try {
    // Callers free their tensors as soon as the operations have failed, so the GPU must be done with them.
    gpu.drain(with_deadline(kAbortPatience, "the GPU is still busy"));
  } catch (const Error& error) {
    // A long kernel of the application will end by itself, unless that is what has stalled the job.
    queue_.update([] {});
    if (queue_.has_started() || (!queue_.empty() && reason.code() == ErrorCode::kStall))
      end_process("its GPU still hangs");
    options_.warn(cat("rank ", rank_, " could not wait for its GPU: ", error.what()));
  }
}

// A thread that waits for the GPU cannot be interrupted, so the job would otherwise hold its GPUs for ever.
void DeviceExecutor::end_process(const char* cause) {
  if (std::exchange(has_given_up_, true)) return;
  options_.say(
      LogLevel::kFatal,
      cat("rank ", rank_, options_.may_exit ? " exits: " : " cannot go on: ", cause, " ",
          in_seconds(kAbortPatience),
          " after its collectives were aborted. Check that GPU with nvidia-smi, and the kernel's log for "
          "Xid errors. The cause of the abort: ",
          failure_->what()));
  if (options_.may_exit) std::_Exit(EXIT_FAILURE);
}

}  // namespace hvd::core
