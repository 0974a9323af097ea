#include "bindings/python/native/graph/calls.h"

#include <condition_variable>
#include <list>

#include "bindings/python/native/session.h"
#include "ops/base/thread.h"

namespace hvd::python::graph {
namespace {

struct Served {
  std::mutex mutex;
  std::shared_ptr<core::Runtime> runtime;
};

/// Never freed, since a framework's threads may run on while the process exits.
Served& served() {
  static auto* const kServed = new Served;
  return *kServed;
}

std::atomic<bool> has_graphs = false;

/// Frees the name of an operation that is done or blocks until it is, and throws its error.
void conclude(core::Runtime& runtime, core::Operation& operation) {
  runtime.wait(operation);
  if (!operation.warning.empty()) runtime.options().warn(std::exchange(operation.warning, {}));
}

struct OpenCall {
  std::shared_ptr<core::Runtime> runtime;
  core::Handle operation;
  Done done;
  core::Clock::time_point since = core::Clock::now();

  void complete() const {
    const std::optional<core::Error> error = error_of([&] { conclude(*runtime, *operation); });
    done(operation.get(), error ? &*error : nullptr);
  }
};

/// The calls that graphs have started, and two threads that look after them.
class OpenCalls {
 public:
  static OpenCalls& instance() {
    static auto* const kInstance = new OpenCalls;
    return *kInstance;
  }

  void add(OpenCall call) {
    const std::shared_ptr<core::Runtime> runtime = call.runtime;
    const core::Handle operation = call.operation;
    std::unique_lock lock(mutex_);
    const auto place = open_.insert(open_.end(), std::move(call));
    if (std::exchange(is_watcher_asleep_, false)) has_open_.notify_one();
    lock.unlock();
    runtime->on_completion(*operation, [this, place] {
      {
        const std::scoped_lock held(mutex_);
        finished_.splice(finished_.end(), open_, place);
      }
      has_finished_.notify_one();
    });
  }

 private:
  static constexpr core::Duration kLongWait = std::chrono::milliseconds(250);

  OpenCalls() {
    ops::start_thread("hvd-graph", [this] { complete_calls(); }).detach();
    ops::start_thread("hvd-graph-wait", [this] { watch_calls(); }).detach();
  }

  /// A framework may run a node's successors inside `done`, which the driver must not do.
  [[noreturn]] void complete_calls() {
    for (;;) {
      std::list<OpenCall> finished;
      {
        std::unique_lock lock(mutex_);
        has_finished_.wait(lock, [&] { return !finished_.empty(); });
        finished.swap(finished_);
      }
      for (; !finished.empty(); finished.pop_front()) finished.front().complete();
    }
  }

  /// No caller waits for a graph's call. This thread does once it takes long, so that the deadlock check and
  /// the stall reports know where the rank is.
  [[noreturn]] void watch_calls() {
    for (;; std::this_thread::sleep_for(kLongWait)) {
      std::unique_lock lock(mutex_);
      is_watcher_asleep_ = open_.empty();
      has_open_.wait(lock, [&] { return !is_watcher_asleep_; });
      if (open_.empty() || core::Clock::now() < open_.front().since + kLongWait) continue;
      const std::shared_ptr<core::Runtime> runtime = open_.front().runtime;
      const core::Handle operation = open_.front().operation;
      lock.unlock();
      error_of([&] { runtime->wait(*operation); });  // The error reaches the graph by the other thread.
    }
  }

  std::mutex mutex_;
  std::condition_variable has_open_;
  std::condition_variable has_finished_;
  bool is_watcher_asleep_ = false;
  /// The oldest is first.
  std::list<OpenCall> open_;
  std::list<OpenCall> finished_;
};

}  // namespace

std::shared_ptr<core::Runtime> runtime() {
  const std::scoped_lock lock(served().mutex);
  if (served().runtime) return served().runtime;
  // Programs written for Horovod look for the text after the colon.
  fail(core::ErrorCode::kNotRunning,
       "hvdcpp is not running: Horovod has not been initialized; use hvd.init().");
}

bool is_in_use() { return has_graphs.load(std::memory_order_relaxed); }

void start(core::Collective&& collective, Done done) noexcept {
  has_graphs = true;
  OpenCall call{.done = std::move(done)};
  const std::optional<core::Error> error = error_of([&] {
    call.runtime = runtime();
    if (call.runtime->placement().size > 1) OpenCalls::instance();  // Starting its threads may fail.
    call.operation = call.runtime->submit(std::move(collective));
  });
  if (error) return call.done(nullptr, &*error);
  if (call.operation->is_done()) return call.complete();
  OpenCalls::instance().add(std::move(call));
}

core::Handle run(core::Collective&& collective) {
  if (collective.stream) has_graphs = true;
  const std::shared_ptr<core::Runtime> owner = runtime();
  core::Handle operation = owner->submit(std::move(collective), core::Schedule::kOnWait);
  try {
    conclude(*owner, *operation);
  } catch (...) {
    // A signal's handler may raise while the deadlock check runs Python, and the caller then frees the
    // tensors.
    while (!operation->is_done()) error_of([&] { owner->wait(*operation); });
    throw;
  }
  return operation;
}

void bind_calls(py::module_& module) {
  module.def("expect_graphs", [] { has_graphs = true; });
  module.def("serve_graphs", [](const Session* session) {
    std::shared_ptr<core::Runtime> other = session == nullptr ? nullptr : session->shared_runtime();
    const std::scoped_lock lock(served().mutex);
    served().runtime.swap(other);
  });
}

}  // namespace hvd::python::graph
