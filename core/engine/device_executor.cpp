#include "core/engine/device_executor.h"

#include <algorithm>

#include "ops/cpu/adasum.h"
#include "ops/cuda/carriers.h"
#include "ops/cuda/gpu_memory.h"
#include "ops/cuda/nvtx.h"
#include "ops/cuda/packing_backend.h"
#include "ops/cuda/polling.h"
#include "ops/nccl/nccl_carrier.h"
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
    if (std::string_view(error.what()).starts_with(who)) throw;
    fail(ErrorCode::kSystem, who, error.what(), ". Horovod has been shut down.");
  }
}

void DeviceExecutor::run(std::span<const Task> tasks, const SetContext& group) {
  if (std::ranges::none_of(tasks, has_cuda_tensors)) return;
  // A host that runs ahead of a failed communicator would fill the GPU's queue, and then block in a launch.
  check_health();
  naming_culprit([&] {
    const ops::cuda::NvtxRange range([&] { return describe(tasks); });
    const ops::cuda::SharedGpu& gpu = streams_.gpu();
    ops::Backend& backend = backend_for(*tasks[0].decision->key.request, group);
    std::vector<StreamEvents*> tickets;
    for (const Task& task : tasks) {
      if (task.operation != nullptr && task.operation->events)
        tickets.push_back(task.operation->events.get());
    }
    for (const StreamEvents* events : tickets) events->ready.hold_back(gpu->stream());
    execute(tasks, group, ops::cuda::GpuMemory(gpu), backend);
    const auto finished = std::make_shared<const ops::cuda::Event>(gpu, gpu->stream());
    for (StreamEvents* events : tickets) events->finished = finished;
  });
}

ops::Backend& DeviceExecutor::backend_for(const Request& request, const SetContext& group) {
  Route& route = routes_[request.set];
  if (!route.backend) {
    route.members = group.members;
    route.backend = ops::cuda::make_packing_backend(streams_.gpu(), make_carrier(route, group));
  }
  if (request.op != ReduceOp::kAdasum || request.kind != Kind::kAllreduce) return *route.backend;
  if (!route.adasum) {
    // Scripts scale their learning rate for what Horovod does with NCCL: it averages the ranks of a host.
    const int team = route.communicator ? transport_.placement().cross_rank : rank_;
    route.host_adasum = group.adasum(team);
    route.adasum = ops::cuda::make_host_carrier(streams_.gpu(), *route.host_adasum, check_);
  }
  return *route.adasum;
}

std::unique_ptr<ops::Backend> DeviceExecutor::make_carrier(Route& route, const SetContext& group) {
  const ops::cuda::SharedGpu& gpu = streams_.gpu();
  if (group.members.size() == 1) return ops::cuda::make_solo_carrier(gpu);
  auto through_host = ops::cuda::make_host_carrier(gpu, *group.backend, check_);
  auto verdict = ops::nccl::vote(options_.nccl_library, *gpu, *group.backend, group.members, rank_);
  if (!verdict.api) {
    if (!std::exchange(has_warned_, true) && rank_ == group.members.first()) {
      options_.warn(cat("CUDA tensors travel through host memory, which is slow: ", verdict.obstacle));
    }
    return through_host;
  }
  route.communicator = std::make_unique<ops::nccl::Communicator>(
      std::move(*verdict.api), gpu, group.members.size(), group.members.position_of(rank_), check_);
  route.communicator->connect(verdict.id);
  if (!needs_watching_.exchange(true)) transport_.waiter().doorbell().summon();
  return ops::nccl::make_carrier(*route.communicator, std::move(through_host));
}

void DeviceExecutor::check_health() const {
  naming_culprit([&] {
    for (const auto& [set, route] : routes_) {
      if (route.communicator) route.communicator->check_health();
    }
  });
}

// Closing a communicator may wait for its other members, so all close it at one entry of the job's order.
void DeviceExecutor::apply(const Decision& decision) {
  const Request& request = *decision.key.request;
  for (auto entry = routes_.begin(); entry != routes_.end();) {
    auto& [set, route] = *entry;
    const bool is_removed =
        request.kind == Kind::kRemoveSet && decision.objection.empty() && request.target == set;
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
  // The callers of queued operations have gone on, and there may be no later call to raise in.
  if (!was_idle)
    options_.warn(
        cat("rank ", rank_,
            " gives up the collectives on its GPU, whose results are now undefined: ", reason.what()));

  // An abort may wait for the device, where another communicator's kernel can be stuck, so all start first.
  for (auto& [set, route] : routes_) {
    if (route.communicator) route.communicator->abort();
  }
  routes_.clear();
  try {
    // The tensors are released as soon as their operations have failed.
    gpu.drain(with_deadline(kAbortPatience, "the GPU is still busy"));
  } catch (const Error& error) {
    options_.warn(cat("rank ", rank_, " could not wait for its GPU: ", error.what()));
  }
}

}  // namespace hvd::core
