// What a torch.distributed process group needs of the runtime. _native.pyi describes the calls.

#include <pybind11/stl.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "bindings/python/native/capsules.h"
#include "bindings/python/native/session.h"

namespace hvd::python {
namespace {

core::Duration to_duration(double seconds) {
  constexpr double kCentury = 100 * 365 * 86'400.0;  // timedelta.max would overflow the clock.
  if (!(seconds >= 0))
    fail(core::ErrorCode::kInvalidArgument, "the timeout is ", seconds, " s. Pass 0 or more.");
  return std::chrono::ceil<core::Duration>(std::chrono::duration<double>(std::min(seconds, kCentury)));
}

std::vector<ops::Tensor> view_all(const py::tuple& capsules) {
  std::vector<ops::Tensor> tensors;
  tensors.reserve(capsules.size());
  for (const py::handle capsule : capsules) tensors.push_back(view_capsule(capsule));
  return tensors;
}

/// A submitted call of a Group, with the capsules that keep its tensors alive.
class Transfer {
 public:
  Transfer(std::shared_ptr<Session> session, std::shared_ptr<const std::vector<int>> ranks, py::tuple inputs,
           py::tuple outputs, core::Collective collective, core::Schedule schedule)
      : session_(std::move(session)),
        ranks_(std::move(ranks)),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)) {
    collective.inputs = view_all(inputs_);
    collective.outputs = view_all(outputs_);
    operation_ = session_->runtime().submit(std::move(collective), schedule);
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  ~Transfer() {  // NOLINT(bugprone-exception-escape): out of memory here, nothing could be kept safe.
    if (uses_tensors(*operation_)) session_->keep_alive(operation_, py::make_tuple(inputs_, outputs_));
  }

  bool poll() const { return operation_->is_done(); }

  void wait(double timeout) {
    {
      const py::gil_scoped_release no_gil;
      core::Runtime& runtime = session_->runtime();
      timeout == 0 ? runtime.wait(*operation_, check_signals())
                   : runtime.wait_for(*operation_, to_duration(timeout), check_signals());
    }
    session_->release_orphans();
  }

  int source() const {
    if (!poll() || operation_->key.request->kind != core::Kind::kReceive) return core::kAnySource;
    return static_cast<int>(std::ranges::find(*ranks_, operation_->value) - ranks_->begin());
  }

  void on_completion(std::function<void()> callback) {
    session_->runtime().on_completion(*operation_, std::move(callback));
  }

 private:
  std::shared_ptr<Session> session_;
  std::shared_ptr<const std::vector<int>> ranks_;
  py::tuple inputs_;
  py::tuple outputs_;
  core::Handle operation_;
};

class Group {
 public:
  using Splits = std::optional<std::vector<int64_t>>;

  Group(std::shared_ptr<Session> session, const std::string& key, const std::vector<int>& ranks,
        double timeout)
      : session_(std::move(session)),
        ranks_(std::make_shared<const std::vector<int>>(ranks)),
        time_limit_(to_duration(timeout)) {
    const py::gil_scoped_release no_gil;
    set_ = session_->runtime().add_group(key, ranks, time_limit_, check_signals());
  }

  void set_timeout(double seconds) { time_limit_ = to_duration(seconds); }

  void close() {
    if (std::exchange(is_closed_, true)) return;
    const py::gil_scoped_release no_gil;
    session_->runtime().remove_group(set_);
  }

  template <core::Schedule kSchedule>
  auto submit(int kind, const py::object& inputs, const py::object& outputs, int op, double prescale,
              int peer, int tag, Splits splits, Splits received_splits, double timeout) {
    if (is_closed_)
      fail(core::ErrorCode::kInvalidArgument, "this process group has been destroyed. Make a new one.");
    core::Collective collective{.kind = numbered(kind, core::Kind::kReceive, "kind"),
                                .set = set_,
                                .op = numbered(op, core::ReduceOp::kBitXor, "op"),
                                .prescale = prescale,
                                .tag = tag,
                                .splits = std::move(splits),
                                .time_limit = timeout == 0 ? time_limit_ : to_duration(timeout),
                                .flat = true,
                                .received_splits = std::move(received_splits)};
    collective.root = rank_at(peer, collective);
    if constexpr (kSchedule == core::Schedule::kOnWait) {
      Transfer transfer(session_, ranks_, inputs, outputs, std::move(collective), kSchedule);
      transfer.wait(0);
      return transfer.source();
    } else {
      return std::make_unique<Transfer>(session_, ranks_, inputs, outputs, std::move(collective), kSchedule);
    }
  }

 private:
  template <class Enum>
  static Enum numbered(int number, Enum last, const char* subject) {
    if (number >= 0 && number <= static_cast<int>(last)) return static_cast<Enum>(number);
    fail(core::ErrorCode::kInvalidArgument, "there is no ", subject, " with the number ", number, ".");
  }

  int rank_at(int place, const core::Collective& collective) const {
    if (!has_root(collective.kind) && !is_point_to_point(collective.kind)) return 0;
    if (collective.kind == core::Kind::kReceive && place == core::kAnySource) return place;
    if (place >= 0 && place < std::ssize(*ranks_)) return (*ranks_)[place];
    collective.refuse(core::ErrorCode::kInvalidArgument, "invalid ", has_root(collective.kind) ? "root " : "",
                      "rank ", place, ". The group's ranks are 0 to ", ranks_->size() - 1, ".");
  }

  std::shared_ptr<Session> session_;
  std::shared_ptr<const std::vector<int>> ranks_;
  core::Duration time_limit_;
  int set_ = 0;
  bool is_closed_ = false;
};

/// Hands completions from the runtime's threads, which must not wait for the GIL, to threads of Python's.
class CompletionQueue : public std::enable_shared_from_this<CompletionQueue> {
 public:
  void watch(Transfer& transfer, int64_t token) {
    transfer.on_completion([self = shared_from_this(), token] {
      const std::scoped_lock lock(self->mutex_);
      self->tokens_.push_back(token);
      self->changed_.notify_one();
    });
  }

  std::optional<int64_t> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_closed_ || !tokens_.empty(); });
    if (tokens_.empty()) return std::nullopt;
    const int64_t token = tokens_.front();
    tokens_.pop_front();
    return token;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<int64_t> tokens_;
  bool is_closed_ = false;
};

}  // namespace

void bind_group(py::module_& module) {
  using core::Schedule;
  py::class_<Transfer>(module, "Transfer")
      .def("poll", &Transfer::poll)
      .def("wait", &Transfer::wait, py::arg("timeout") = 0.0)
      .def_property_readonly("source", &Transfer::source);
  py::class_<Group>(module, "Group")
      .def(py::init<std::shared_ptr<Session>, const std::string&, const std::vector<int>&, double>())
      .def("set_timeout", &Group::set_timeout)
      .def("close", &Group::close)
      .def("run", &Group::submit<Schedule::kOnWait>)
      .def("start", &Group::submit<Schedule::kNow>)
      .def("start_soon", &Group::submit<Schedule::kSoon>);
  py::class_<CompletionQueue, std::shared_ptr<CompletionQueue>>(module, "CompletionQueue")
      .def(py::init<>())
      .def("watch", &CompletionQueue::watch)
      .def("take", &CompletionQueue::take, py::call_guard<py::gil_scoped_release>())
      .def("close", &CompletionQueue::close);
  module.attr("REDUCE") = static_cast<int>(core::Kind::kReduce);
  module.attr("GATHER") = static_cast<int>(core::Kind::kGather);
  module.attr("SCATTER") = static_cast<int>(core::Kind::kScatter);
  module.attr("BARRIER") = static_cast<int>(core::Kind::kOrderedBarrier);
  module.attr("SEND") = static_cast<int>(core::Kind::kSend);
  module.attr("RECEIVE") = static_cast<int>(core::Kind::kReceive);
  module.attr("ANY_SOURCE") = core::kAnySource;
}

}  // namespace hvd::python
