#include "bindings/python/native/session.h"

#include <pybind11/stl.h>

#include <optional>

#include "bindings/python/native/application.h"
#include "bindings/python/native/capsules.h"

namespace hvd::python {

const core::Check& check_signals() {
  static const core::Check kCheck = [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  return kCheck;
}

namespace {

/// What the adapter has registered. Never released, since a stream may be needed until the interpreter ends.
py::object& stream_source() {
  static auto* const kSource = new py::object;
  return *kSource;
}

core::Stream current_stream(int gpu) {
  const py::gil_scoped_acquire gil;
  if (!stream_source()) return nullptr;
  return static_cast<core::Stream>(PyLong_AsVoidPtr(py::int_(stream_source()(gpu)).ptr()));
}

}  // namespace

Session::Session(std::vector<int> subset, std::optional<uintptr_t> comm) {
  auto launch = core::Launch::from_environment();
  launch.subset = std::move(subset);
  launch.comm = comm;
  auto options = core::Options::from_environment();
  options.current_stream = current_stream;
  options.application = python_application();
  const py::gil_scoped_release no_gil;
  runtime_ = std::make_unique<core::Runtime>(launch, options, check_signals());
}

Session::~Session() = default;

void Session::wait(core::Operation& operation) {
  const py::gil_scoped_release no_gil;
  runtime_->wait(operation, check_signals());
}

void Session::keep_alive(core::Handle operation, py::object tensors) {
  release_orphans();
  orphans_.emplace_back(std::move(operation), std::move(tensors));
}

void Session::release_orphans() {
  if (orphans_.empty()) return;
  // Releasing a tensor can run any Python code, so the list is not changed while that happens.
  auto earlier = std::exchange(orphans_, {});
  for (auto& orphan : earlier) {
    if (uses_tensors(*orphan.first)) orphans_.push_back(std::move(orphan));
  }
}

void Session::shutdown() {
  {
    const py::gil_scoped_release no_gil;
    runtime_->shutdown();
  }
  std::exchange(orphans_, {});
}

namespace {

/// A submitted collective, and the capsules that keep its tensors alive.
class Pending {
 public:
  Pending(std::shared_ptr<Session> session, core::Collective&& collective, py::object inputs,
          py::object outputs, core::Schedule schedule)
      : session_(std::move(session)), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
    collective.inputs = view_capsules(inputs_);
    if (!outputs_.is_none()) collective.outputs = view_capsules(outputs_);
    operation_ = session_->runtime().submit(std::move(collective), schedule);
  }
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;

  ~Pending() {  // NOLINT(bugprone-exception-escape): out of memory here, nothing could be kept safe.
    if (uses_tensors(*operation_)) session_->keep_alive(operation_, py::make_tuple(inputs_, outputs_));
  }

  bool poll() { return session_->runtime().poll(*operation_); }

  /// The capsules of the tensors that the runtime made. An alltoall's received splits follow as a list.
  py::list wait() {
    session_->wait(*operation_);
    session_->release_orphans();
    py::list results;
    for (ops::OwnedTensor& result : std::exchange(operation_->results, {})) {
      results.append(to_capsule(std::move(result)));
    }
    if (!operation_->received_splits.empty()) results.append(operation_->received_splits);
    return results;
  }

 private:
  std::shared_ptr<Session> session_;
  py::object inputs_;
  py::object outputs_;
  core::Handle operation_;
};

/// Session.submit, as _native.pyi declares it. It is a bare C function, since pybind11's dispatch would be a
/// tenth of a small collective.
class SubmitCall {
 public:
  static void add_to(py::handle session_class) {
    // NOLINTNEXTLINE(bugprone-casting-through-void): CPython's way to register a fast call.
    static PyMethodDef definition{"submit", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                                  METH_FASTCALL, nullptr};
    session_class.attr("submit") = py::reinterpret_steal<py::object>(
        PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(session_class.ptr()), &definition));
  }

 private:
  enum : size_t {
    kWait,
    kKind,
    kInputs,
    kOutputs,
    kName,
    kSet,
    kOp,
    kPrescale,
    kPostscale,
    kRoot,
    kSplits,
    kToleratesJoin,
    kCount
  };
  using Arguments = std::span<PyObject* const, kCount>;

  template <class T>
  static T read(PyObject* argument, const char* subject, const char* expected) {
    py::detail::make_caster<T> caster;
    if (caster.load(argument, /*convert=*/true)) return py::detail::cast_op<T>(std::move(caster));
    fail(core::ErrorCode::kInvalidArgument, subject, " is ", py::repr(argument).cast<std::string>(),
         ". Pass ", expected, ".");
  }

  static core::Collective collective_from(Arguments arguments) {
    const int op = read<int>(arguments[kOp], "op", "Average, Sum, Adasum, Min, Max or Product");
    if (op < 0 || op > static_cast<int>(core::ReduceOp::kProduct)) {
      fail(core::ErrorCode::kInvalidArgument, "op is ", op, ". Use Average, Sum, Min, Max or Product.");
    }
    return {
        .kind = static_cast<core::Kind>(read<int>(arguments[kKind], "kind", "a kind")),
        .name = read<std::string>(arguments[kName], "name", "text that UTF-8 can hold"),
        .set = read<int>(arguments[kSet], "the process set", "a registered one"),
        .op = static_cast<core::ReduceOp>(op),
        .prescale = read<double>(arguments[kPrescale], "prescale_factor", "a number"),
        .postscale = read<double>(arguments[kPostscale], "postscale_factor", "a number"),
        .root = read<int>(arguments[kRoot], "root_rank", "the global rank of a member"),
        .splits = read<std::optional<std::vector<int64_t>>>(arguments[kSplits], "splits", "numbers of rows"),
        .tolerates_join = arguments[kToleratesJoin] == Py_True};
  }

  /// Returns what Pending::wait does if the call waits, and else the Pending.
  static py::object submit(std::shared_ptr<Session> session, Arguments arguments) {
    auto inputs = py::reinterpret_borrow<py::object>(arguments[kInputs]);
    auto outputs = py::reinterpret_borrow<py::object>(arguments[kOutputs]);
    if (arguments[kWait] == Py_True) {
      return Pending(std::move(session), collective_from(arguments), std::move(inputs), std::move(outputs),
                     core::Schedule::kOnWait)
          .wait();
    }
    return py::cast(std::make_unique<Pending>(std::move(session), collective_from(arguments),
                                              std::move(inputs), std::move(outputs), core::Schedule::kNow));
  }

  static PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count) try {
    // The descriptor has checked the type, which is all that a cast would add.
    auto session = reinterpret_cast<py::detail::instance*>(self)
                       ->get_value_and_holder()
                       .holder<std::shared_ptr<Session>>();
    if (count != kCount) throw py::type_error("submit takes 12 arguments");
    return submit(std::move(session), Arguments(arguments, kCount)).release().ptr();
#ifdef __GLIBCXX__
  } catch (const abi::__forced_unwind&) {
    throw;  // The interpreter is ending a daemon thread.
#endif
  } catch (...) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
};

void bind_placement(py::class_<Session, std::shared_ptr<Session>>& session) {
  const auto field = [&](const char* name, int core::Placement::*member) {
    session.def_property_readonly(name,
                                  [member](Session& self) { return self.runtime().placement().*member; });
  };
  field("rank", &core::Placement::rank);
  field("size", &core::Placement::size);
  field("local_rank", &core::Placement::local_rank);
  field("local_size", &core::Placement::local_size);
  field("cross_rank", &core::Placement::cross_rank);
  field("cross_size", &core::Placement::cross_size);
  session.def_property_readonly("is_homogeneous",
                                [](Session& self) { return self.runtime().placement().is_homogeneous; });
}

}  // namespace

std::vector<core::Term> to_terms(const Terms& pairs) {
  std::vector<core::Term> terms;
  terms.reserve(pairs.size());
  for (const auto& [subject, value] : pairs) terms.push_back({subject, value});
  return terms;
}

void bind_session(py::module_& module) {
  module.def("is_mpi_job", [] {
    return core::is_mpi_job(core::Launch::from_environment(), core::Options::from_environment());
  });
  module.def("set_stream_source", [](py::function source) { stream_source() = std::move(source); });
  py::class_<Pending>(module, "Pending").def("poll", &Pending::poll).def("wait", &Pending::wait);

  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Session, std::shared_ptr<Session>> session(module, "Session");
  SubmitCall::add_to(session);
  bind_placement(session);
  session.def(py::init<std::vector<int>, std::optional<uintptr_t>>())
      .def("shutdown", &Session::shutdown)
      .def(
          "start_timeline",
          [](Session& self, const std::string& path, bool mark_cycles) {
            self.runtime().start_timeline(path, mark_cycles);
          },
          no_gil)
      .def(
          "stop_timeline", [](Session& self) { self.runtime().stop_timeline(); }, no_gil)
      .def(
          "barrier", [](Session& self, int set) { self.runtime().barrier(set, check_signals()); }, no_gil)
      .def(
          "join",
          [](Session& self, int gpu) {
            self.runtime().streams().prefer_gpu(gpu);
            return self.runtime().join(check_signals());
          },
          no_gil)
      .def(
          "agree",
          [](Session& self, std::string topic, const Terms& terms, int set) {
            self.runtime().agree(std::move(topic), to_terms(terms), set, check_signals());
          },
          no_gil)
      .def(
          "add_process_set",
          [](Session& self, const std::vector<int>& ranks) {
            return self.runtime().add_process_set(core::RankSet(ranks), check_signals());
          },
          no_gil)
      .def(
          "remove_process_set",
          [](Session& self, int set) { self.runtime().remove_process_set(set, check_signals()); }, no_gil);
}

}  // namespace hvd::python
