#include <future>

#include "core/api/boundary.h"
#include "ops/cuda/allocation.h"

namespace hvd::c_abi {

using api::current_failure;

struct Operation {
  Runtime* runtime;
  core::Handle handle;
  std::vector<std::future<void>> callbacks;

  /// The driver runs them just after the operation is done. They may use what the caller frees next.
  void await_callbacks() const {
    if (!handle->is_done()) return;
    for (const std::future<void>& callback : callbacks) callback.wait();
  }
};

struct Memory {
  ops::OwnedTensor tensor;
};

Failure* hvdcpp_check_adasum(Runtime* runtime, int32_t set, bool on_gpu) noexcept try {
  runtime->inner->check_adasum(set, on_gpu ? core::Device::kCuda : core::Device::kCpu);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

namespace {

Failure* submit_collective(Runtime* runtime, const Collective* given, bool lacks_memory,
                           Operation** submitted) noexcept try {
  const Collective asked = api::read_struct(given);
  core::Collective collective{.kind = api::to_core(asked.kind),
                              .inputs = api::to_core(asked.inputs),
                              .outputs = api::to_core(asked.outputs),
                              .name = api::to_string(asked.name),
                              .set = asked.set,
                              .op = api::to_core(asked.op),
                              .prescale = asked.prescale,
                              .postscale = asked.postscale,
                              .root = asked.root,
                              .tolerates_join = asked.tolerates_join,
                              .lacks_memory = lacks_memory};
  if (asked.kind == Kind::kSend || asked.kind == Kind::kReceive) collective.tag = asked.tag;
  if (asked.splits.count > 0) collective.splits.emplace(asked.splits.begin(), asked.splits.end());
  // Allocated first: once it is submitted, the caller must get the means to wait for it.
  auto operation = std::make_unique<Operation>(Operation{runtime});
  operation->handle = runtime->inner->submit(
      std::move(collective), asked.is_awaited_at_once ? core::Schedule::kOnWait : core::Schedule::kNow);
  *submitted = operation.release();
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

}  // namespace

Failure* hvdcpp_submit(Runtime* runtime, const Collective* given, Operation** submitted) noexcept {
  return submit_collective(runtime, given, /*lacks_memory=*/false, submitted);
}

Failure* hvdcpp_submit_out_of_memory(Runtime* runtime, const Collective* given,
                                     Operation** submitted) noexcept {
  return submit_collective(runtime, given, /*lacks_memory=*/true, submitted);
}

Failure* hvdcpp_poll(Operation* operation, bool* is_done) noexcept try {
  *is_done = operation->runtime->inner->poll(*operation->handle);
  return nullptr;
} catch (...) {
  return current_failure(operation->runtime);
}

Failure* hvdcpp_wait(Operation* operation) noexcept try {
  Runtime& runtime = *operation->runtime;
  runtime.inner->wait(*operation->handle, runtime.interrupt);
  operation->await_callbacks();
  const std::string& warning = operation->handle->warning;
  if (!warning.empty() && !runtime.has_warned.exchange(true)) runtime.inner->options().warn(warning);
  return nullptr;
} catch (...) {
  return current_failure(operation->runtime);
}

Failure* hvdcpp_wait_for(Operation* operation, double seconds) noexcept try {
  Runtime& runtime = *operation->runtime;
  // What is left until a deadline may be less than nothing.
  const core::Duration limit = api::to_limit(seconds < 0 ? 0 : seconds, "wait_for");
  runtime.inner->wait_for(*operation->handle, limit, runtime.interrupt);
  return nullptr;
} catch (...) {
  operation->await_callbacks();
  return current_failure(operation->runtime);
}

Failure* hvdcpp_on_completion(Operation* operation, void (*callback)(void*), void* context) noexcept try {
  auto has_run = std::make_shared<std::promise<void>>();
  operation->callbacks.push_back(has_run->get_future());
  operation->runtime->inner->on_completion(*operation->handle, [=] {
    callback(context);
    has_run->set_value();
  });
  return nullptr;
} catch (...) {
  return current_failure(operation->runtime);
}

Failure* hvdcpp_take_result(Operation* operation, size_t index, Tensor* tensor, Memory** memory) noexcept
    try {
  // A block of the application's goes back to that stream, which may not be the one that has waited.
  core::Streams::release_to_producer(*operation->handle);
  *memory = new Memory{std::move(operation->handle->results.at(index))};
  const core::Tensor& view = (*memory)->tensor.view;
  *tensor = {.data = view.data,
             .dtype = static_cast<DType>(view.dtype),
             .device = view.device == core::Device::kCuda ? Device::cuda(view.gpu) : Device::cpu(),
             .shape = {view.shape.data(), view.shape.size()}};
  return nullptr;
} catch (...) {
  return current_failure(operation->runtime);
}

void* hvdcpp_block_owner(const Memory* memory) noexcept {
  const std::shared_ptr<ops::cuda::Allocation>& allocation = memory->tensor.device_memory;
  const auto* deleter = allocation ? std::get_deleter<api::FreeBlock>(allocation->block()) : nullptr;
  return deleter != nullptr ? deleter->block.owner : nullptr;
}

void hvdcpp_received_splits(const Operation* operation, List<int64_t>* splits) noexcept {
  const std::vector<int64_t>& received = operation->handle->received_splits;
  *splits = {received.data(), received.size()};
}

int32_t hvdcpp_sender(const Operation* operation) noexcept {
  return static_cast<int32_t>(operation->handle->value);
}

void hvdcpp_free_operation(Operation* operation) noexcept {
  operation->await_callbacks();
  // If another stream has waited, the one that produced the tensors must not reuse their memory too soon.
  core::Streams::release_to_producer(*operation->handle);
  delete operation;
}

void hvdcpp_free_memory(Memory* memory) noexcept { delete memory; }

}  // namespace hvd::c_abi
