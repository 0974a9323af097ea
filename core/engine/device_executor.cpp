#include "core/engine/device_executor.h"

#include <algorithm>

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
using ops::cuda::with_deadline;

/// How long the end of a process set waits for the GPU, which may be far behind the host, and for NCCL.
constexpr Duration kClosingPatience = 60s;
/// After an abort, only the caller's own kernels can still delay the runtime's stream.
constexpr Duration kAbortPatience = 10s;

bool has_cuda_tensors(const Task& task) { return task.decision->key.request->uses(Device::kCuda); }

std::string describe(std::span<const Task> tasks) {
  const std::string first = cat("hvdcpp ", tasks[0].decision->key.label());
  return tasks.size() == 1 ? first : cat(first, " and ", tasks.size() - 1, " more");
}

}  // namespace

DeviceExecutor::DeviceExecutor(Streams& streams, Transport& transport, const Options& options, Check check)
    : streams_(streams),
      transport_(transport),
      rank_(transport.placement().rank),
      options_(options),
      check_(std::move(check)) {}

template <class Call>
void DeviceExecutor::naming_culprit(const Call& call) const {
  try {
    call();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kSystem) throw;
    transport_.check_peers();  // NCCL's errors name no rank, and often only follow from a death.
    const std::string who = cat("on rank ", rank_, ", ");
    if (std::string_view(error.what()).find(who) != std::string_view::npos) throw;
    throw Error::shutdown(ErrorCode::kSystem, cat(who, error.what(), "."));
  }
}

void DeviceExecutor::run(std::span<const Task> tasks, const SetContext& set) {
  if (std::ranges::none_of(tasks, has_cuda_tensors)) return;
  // A host that runs ahead of a failed communicator would fill the GPU's queue, and then block in a launch.
  check_health();
  naming_culprit([&] {
    const ops::cuda::NvtxRange range([&] { return describe(tasks); });
    const ops::cuda::SharedGpu& gpu = streams_.gpu();
    ops::Backend& backend = backend_for(*tasks[0].decision->key.request, set);
    std::vector<StreamEvents*> all_events;
    for (const Task& task : tasks) {
      if (task.operation != nullptr && task.operation->events)
        all_events.push_back(task.operation->events.get());
    }
    for (const StreamEvents* events : all_events) events->ready.hold_back(gpu->stream());
    execute(tasks, set, ops::cuda::GpuMemory(gpu), backend);
    const auto finished = std::make_shared<const ops::cuda::Event>(gpu, gpu->stream());
    for (StreamEvents* events : all_events) events->finished = finished;
  });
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
  route.communicator->connect(verdict.id);
  needs_watching_ = true;
  return ops::nccl::make_backend(*route.communicator, std::move(through_host));
}

void DeviceExecutor::check_health() const {
  naming_culprit([&] {
    for (const auto& [set, route] : routes_) {
      if (route.communicator) route.communicator->check_health();
    }
  });
}

// Closing a communicator may wait for its other members, so all of them close it at the same decision.
void DeviceExecutor::apply(const Decision& decision) {
  const Request& request = *decision.key.request;
  for (auto entry = routes_.begin(); entry != routes_.end();) {
    auto& [set, route] = *entry;
    const bool is_removed =
        (request.kind == Kind::kRemoveSet && decision.objection.empty() && request.target == set) ||
        (request.kind == Kind::kLeaveGroup && request.set == set);
    const bool is_left =
        request.kind == Kind::kLeave && route.members.contains(static_cast<int>(decision.value));
    if (is_removed || is_left) naming_culprit([this, entry] { close(entry->second); });
    entry = is_removed || is_left ? routes_.erase(entry) : std::next(entry);
  }
}

void DeviceExecutor::close(Route& route) {
  const Check check =
      with_deadline(kClosingPatience, "the GPU's last collectives did not end within a minute", [this] {
        transport_.check_peers();
        check_health();
      });
  streams_.gpu()->drain(check);
  if (route.communicator) route.communicator->close(check);
}

void DeviceExecutor::abort(const Error& reason) {
  needs_watching_ = false;
  if (routes_.empty()) return;
  const ops::cuda::Gpu& gpu = *streams_.gpu();
  bool was_idle = false;
  try {
    was_idle = gpu.is_idle();
  } catch (const Error&) {  // A GPU that has failed was not idle.
  }
  // A wait for CUDA tensors returns once the work is queued, so there may be no call left to raise the error
  // in.
  if (!was_idle)
    options_.warn(
        cat("rank ", rank_,
            " gives up the collectives on its GPU, whose results are now undefined: ", reason.what()));

  // An abort may wait for the device, on which another communicator's kernel can be stuck. So all aborts are
  // started before any is waited for.
  for (auto& [set, route] : routes_) {
    if (route.communicator) route.communicator->abort();
  }
  routes_.clear();
  try {
    // Callers free their tensors as soon as the operations have failed, so the GPU must be done with them.
    gpu.drain(with_deadline(kAbortPatience, "the GPU is still busy"));
  } catch (const Error& error) {
    options_.warn(cat("rank ", rank_, " could not wait for its GPU: ", error.what()));
  }
}

}  // namespace hvd::core
