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
      check_(std::move(check)),
      config_{.blocking = api_.version >= kGroupedAbortVersion ? 1 : 0} {}

Communicator::~Communicator() {  // NOLINT(bugprone-exception-escape): its threads must not outlive it.
  abort();
  if (aborter_.joinable()) aborter_.join();
}

/// Valid once there is a handle. By then NCCL has copied the variables of nccl.conf into the environment.
bool Communicator::is_blocking() const {
  const std::string forced = environment("NCCL_COMM_BLOCKING");
  return forced == "1" || (forced != "0" && config_.blocking == 1);
}

void Communicator::require(const char* what, Result result) const {
  if (result == kSuccess || result == kInProgress) return;
  // An abort may be freeing the handle, and the text belongs to the whole process anyway.
  const std::string detail = api_.get_last_error.call(nullptr);
  fail(ErrorCode::kSystem, what, " failed with NCCL error ", static_cast<int>(result), " (",
       api_.get_error_string.call(result), detail.empty() ? "" : ": ", detail,
       "). Run with NCCL_DEBUG=WARN to see more");
}

bool Communicator::is_settled(const char* what) const {
  if (is_ending_) fail(ErrorCode::kSystem, what, " was aborted");
  Result state = kSuccess;
  require(api_.get_async_error.name, api_.get_async_error.call(handle_, &state));
  require(what, state);
  return state == kSuccess;
}

void Communicator::use_handle(const std::function<void()>& calls) {
  const Gpu::Scope scope(*gpu_);
  const std::scoped_lock lock(in_call_);
  if (is_ending_) fail(ErrorCode::kSystem, "the communicator has been aborted");
  calls();
}

void Communicator::connect(const UniqueId& id) {
  is_home_busy_ = true;
  std::future<void> made = home_.post([this, id] {
    use_handle([&] {
      Config config = config_;
      const Result result = api_.init.call(&handle_, size_, id, position_, &config);
      require(api_.init.name, result);
      defers_launches_ = result == kInProgress || !is_blocking();
    });
  });
  while (made.wait_for(Waiter::kCheckInterval) != std::future_status::ready) check_();
  made.get();
  is_home_busy_ = false;
  poll_until([this] { return is_settled(api_.init.name); }, check_);
}

void Communicator::group(const std::function<void()>& calls) {
  // These versions connect a collective's peers at the start, and launch it at once even if non-blocking.
  const bool is_direct = !defers_launches_ || api_.version < kGroupedAbortVersion;
  is_direct ? launch(calls) : launch_at_home(calls);
}

void Communicator::exchange(const std::function<void()>& calls) {
  defers_launches_ ? launch_at_home(calls) : launch(calls);
}

void Communicator::launch(const std::function<void()>& calls) {
  use_handle([&] {
    require(api_.group_start.name, api_.group_start.call());
    try {
      calls();
    } catch (...) {
      api_.group_end.call();  // The thread's next call of NCCL must not land in this group.
      throw;
    }
    require(api_.group_end.name, api_.group_end.call());
  });
}

void Communicator::launch_at_home(const std::function<void()>& calls) {
  is_home_busy_ = true;
  {
    const cuda::CallWatch::Call call;
    home_.post([&] { launch(calls); }).get();
  }
  is_home_busy_ = false;
  // A thread of NCCL's may launch the kernels. Whatever is queued before it has done so would overtake them.
  poll_until([this] { return is_settled("a collective"); }, check_);
}

void Communicator::check_health() const {
  if (!is_home_busy_) is_settled("a collective");
}

void Communicator::close() {
  is_home_busy_ = true;
  home_.post([this] { finalize_and_destroy(); });
}

void Communicator::finalize_and_destroy() {
  const auto* release = &api_.destroy;
  try {
    use_handle([this] {
      require(api_.finalize.name, api_.finalize.call(handle_));
      poll_until([this] { return is_settled(api_.finalize.name); }, [] {});
    });
  } catch (const Error&) {
    release = &api_.abort;  // All of its collectives have ended, so this is no failure of the job.
  }
  if (is_ending_.exchange(true)) return;
  const Gpu::Scope scope(*gpu_);
  release->call(handle_);
  has_ended_ = true;
}

void Communicator::abort() {
  if (is_ending_.exchange(true)) return;
  aborter_ = start_thread("hvd-nccl-abort", [this] {
    run_abort();
    has_ended_ = true;
  });
}

void Communicator::run_abort() {
  const auto handle = [this] { return __atomic_load_n(&handle_, __ATOMIC_ACQUIRE); };
  std::unique_lock no_call(in_call_, std::defer_lock);
  while (!no_call.try_lock() && handle() == nullptr)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (handle() == nullptr) return;
  const auto abort_handle = [&] {
    const Gpu::Scope scope(*gpu_);
    api_.abort.call(handle());
  };
  if (!is_blocking()) {
    if (no_call) no_call.unlock();
    return home_.post(abort_handle).get();
  }
  // Within a group, an abort only raises the flag at which kernels and blocked calls give up. The group's end
  // frees the communicator, which must wait until no thread is in a call on it.
  const Gpu::Scope scope(*gpu_);
  api_.group_start.call();
  abort_handle();
  if (!no_call) no_call.lock();
  api_.group_end.call();
}

}  // namespace hvd::ops::nccl
