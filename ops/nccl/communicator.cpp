#include "ops/nccl/communicator.h"

#include <utility>

#include "ops/cuda/polling.h"

namespace hvd::ops::nccl {

using cuda::Gpu;
using cuda::poll_until;

Communicator::Communicator(Api api, cuda::SharedGpu gpu, int size, int position, Check check)
    : api_(std::move(api)),
      gpu_(std::move(gpu)),
      size_(size),
      position_(position),
      check_(std::move(check)) {}

void Communicator::require(const char* what, Result result) const {
  if (result == kSuccess || result == kInProgress) return;
  const std::string detail = api_.get_last_error.call(handle_);
  fail(ErrorCode::kSystem, what, " failed with NCCL error ", static_cast<int>(result), " (",
       api_.get_error_string.call(result), detail.empty() ? "" : ": ", detail,
       "). Run with NCCL_DEBUG=WARN to see more");
}

bool Communicator::is_settled(const char* what) const {
  const Gpu::Scope scope(*gpu_);
  Result state = kSuccess;
  require(api_.get_async_error.name, api_.get_async_error.call(handle_, &state));
  require(what, state);
  return state == kSuccess;
}

void Communicator::at_home(const std::function<void()>& calls) {
  std::future<void> done = home_.post([&] {
    const Gpu::Scope scope(*gpu_);
    calls();
  });
  done.get();
}

void Communicator::connect(const UniqueId& id) {
  Config config;
  at_home([&] { require(api_.init.name, api_.init.call(&handle_, size_, id, position_, &config)); });
  poll_until([this] { return is_settled(api_.init.name); }, check_);
}

void Communicator::group(const std::function<void()>& calls) {
  at_home([&] {
    require(api_.group_start.name, api_.group_start.call());
    try {
      calls();
    } catch (...) {
      api_.group_end.call();  // Within a group, an abort would only be queued.
      throw;
    }
    require(api_.group_end.name, api_.group_end.call());
  });
  // A thread of NCCL's may launch the kernels. Whatever is queued before it has done so would overtake them.
  poll_until([this] { return is_settled("a collective"); }, check_);
}

void Communicator::check_health() const {
  if (handle_ != nullptr) is_settled("a collective");
}

void Communicator::close(const Check& check) {
  at_home([this] { require(api_.finalize.name, api_.finalize.call(handle_)); });
  poll_until([this] { return is_settled(api_.finalize.name); }, check);
  at_home([this] { api_.destroy.call(std::exchange(handle_, nullptr)); });
}

void Communicator::abort() {
  if (handle_ == nullptr) return;
  home_.post([this, handle = std::exchange(handle_, nullptr)] {
    const Gpu::Scope scope(*gpu_);
    api_.abort.call(handle);
  });
}

}  // namespace hvd::ops::nccl
