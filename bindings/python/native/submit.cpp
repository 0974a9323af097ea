// Session.submit: the one way from a framework's arrays to the runtime. This file reads its arguments.

#include <pybind11/stl.h>

#include <optional>
#include <span>

#include "bindings/python/native/pending.h"

namespace hvd::python {
namespace {

/// Session.submit, as _native.pyi declares it. It is a bare C function, since pybind11's dispatch would be a
/// tenth of a small collective.
class SubmitMethod {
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
    kFunctions,
    kForm,
    kKind,
    kArrays,
    kName,
    kSet,
    kOp,
    kPrescale,
    kPostscale,
    kPeer,
    kSplits,
    kOut,
    kTag,
    kCount
  };
  using Arguments = std::span<PyObject* const, kCount>;

  template <class T>
  static T convert(PyObject* argument, const char* subject, const char* expected) {
    py::detail::make_caster<T> caster;
    if (caster.load(argument, /*convert=*/true)) return py::detail::cast_op<T>(std::move(caster));
    fail(core::ErrorCode::kInvalidArgument, subject, " is ", py::repr(argument).cast<std::string>(),
         ". Pass ", expected, ".");
  }

  static int read_int(PyObject* argument, const char* subject, const char* expected) {
    if (PyLong_Check(argument)) {
      int overflow = 0;
      const long value = PyLong_AsLongAndOverflow(argument, &overflow);
      if (overflow == 0 && std::in_range<int>(value)) return static_cast<int>(value);
    }
    return convert<int>(argument, subject, expected);
  }

  static double read_factor(PyObject* argument, const char* subject) {
    if (PyFloat_CheckExact(argument)) return PyFloat_AS_DOUBLE(argument);
    return convert<double>(argument, subject, "a number");
  }

  static std::string read_name(PyObject* name) {
    if (name == Py_None) return {};
    if (PyUnicode_Check(name)) return convert<std::string>(name, "name", "text that UTF-8 can hold");
    fail(core::ErrorCode::kInvalidArgument, "name must be a string or None, not ",
         py::repr(name).cast<std::string>(), ".");
  }

  static std::optional<std::vector<int64_t>> read_splits(PyObject* splits) {
    if (splits == Py_None) return std::nullopt;
    return convert<std::vector<int64_t>>(splits, "splits", "numbers of rows");
  }

  static core::ReduceOp read_op(PyObject* argument) {
    constexpr const char* kOps =
        "Average, Sum, Adasum, Min, Max, Product, BitwiseAnd, BitwiseOr or BitwiseXor";
    const int op = read_int(argument, "op", kOps);
    if (op >= 0 && op <= static_cast<int>(core::ReduceOp::kBitXor)) return static_cast<core::ReduceOp>(op);
    fail(core::ErrorCode::kInvalidArgument, "op is ", op, ". Use ", kOps, ".");
  }

  static int read_peer(PyObject* peer, core::Kind kind) {
    if (kind != core::Kind::kReceive) {
      return read_int(peer, kind == core::Kind::kSend ? "dest_rank" : "root_rank",
                      "the global rank of a member");
    }
    if (peer == Py_None) return core::kAnySource;
    constexpr const char* kSources = "the global rank of a member, or None for any member";
    // The `rank - 1` of rank 0 must not pass for any source.
    const int source = read_int(peer, "source_rank", kSources);
    if (source >= 0) return source;
    fail(core::ErrorCode::kInvalidArgument, "source_rank is ", source, ". Pass ", kSources, ".");
  }

  static core::Collective collective_from(Arguments arguments, int form) {
    const auto kind = static_cast<core::Kind>(read_int(arguments[kKind], "kind", "a kind"));
    return {.kind = kind,
            .name = read_name(arguments[kName]),
            .set = read_int(arguments[kSet], "the process set", "a registered one"),
            .op = read_op(arguments[kOp]),
            .prescale = read_factor(arguments[kPrescale], "prescale_factor"),
            .postscale = read_factor(arguments[kPostscale], "postscale_factor"),
            .root = read_peer(arguments[kPeer], kind),
            .tag = read_int(arguments[kTag], "tag", "a whole number from 0 to 2147483647"),
            .splits = read_splits(arguments[kSplits]),
            .tolerates_join = (form & kToleratesJoin) != 0,
            .compression = (form & kInt8) != 0 ? core::Compression::kInt8 : core::Compression::kNone};
  }

  static py::object submit(std::shared_ptr<Session> session, Arguments arguments) {
    PyObject* functions = arguments[kFunctions];
    if (!PyTuple_Check(functions) || PyTuple_GET_SIZE(functions) != static_cast<int>(ArrayFunction::kCount)) {
      throw py::type_error("submit takes an adapter's tuple of array functions");
    }
    const int form = read_int(arguments[kForm], "form", "a form");
    if ((form & kWait) != 0) {
      return Pending(std::move(session), functions, form, arguments[kArrays], arguments[kOut],
                     collective_from(arguments, form))
          .wait();
    }
    return py::cast(std::make_unique<Pending>(std::move(session), functions, form, arguments[kArrays],
                                              arguments[kOut], collective_from(arguments, form)));
  }

  static PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count) try {
    // The descriptor has checked the type, which is all that a cast would add.
    auto session = reinterpret_cast<py::detail::instance*>(self)
                       ->get_value_and_holder()
                       .holder<std::shared_ptr<Session>>();
    if (count != kCount) throw py::type_error("submit takes 13 arguments");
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

void bind_pending(py::module_& module) {
  // Never released, as HorovodInternalError is not.
  static PyObject* timeout_error = PyErr_NewExceptionWithDoc(
      "hvdcpp._native.HorovodTimeoutError",
      "The timeout of synchronize() has passed. The call is still pending.",
      py::make_tuple(py::handle(PyExc_TimeoutError), module.attr("HorovodInternalError")).ptr(), nullptr);
  module.attr("HorovodTimeoutError") = py::handle(timeout_error);
  const auto wait_for = [](Pending& pending, double seconds) {
    try {
      return pending.wait(std::chrono::ceil<core::Duration>(std::chrono::duration<double>(seconds)));
    } catch (const core::Error& error) {
      if (error.code() != core::ErrorCode::kTimeout) throw;
      py::set_error(timeout_error, error.what());
      throw py::error_already_set();
    }
  };
  py::class_<Pending>(module, "Pending")
      .def("poll", &Pending::poll)
      .def("wait", [](Pending& pending) { return pending.wait(); })
      .def("wait_for", wait_for);
}

}  // namespace

void bind_submit(py::module_& module) {
  SubmitMethod::add_to(module.attr("Session"));
  bind_pending(module);
  module.def("allocate_like", &allocate_like);
  module.attr("ASYNC") = 0;
  module.attr("WAIT") = static_cast<int>(kWait);
  module.attr("WAIT_NEXT") = static_cast<int>(kWaitNext);
  module.attr("IN_PLACE") = static_cast<int>(kInPlace);
  module.attr("SINGLE") = static_cast<int>(kSingle);
  module.attr("TOLERATES_JOIN") = static_cast<int>(kToleratesJoin);
  module.attr("INT8") = static_cast<int>(kInt8);
  module.attr("ALLREDUCE") = static_cast<int>(core::Kind::kAllreduce);
  module.attr("ALLGATHER") = static_cast<int>(core::Kind::kAllgather);
  module.attr("BROADCAST") = static_cast<int>(core::Kind::kBroadcast);
  module.attr("ALLTOALL") = static_cast<int>(core::Kind::kAlltoall);
  module.attr("REDUCESCATTER") = static_cast<int>(core::Kind::kReducescatter);
}

}  // namespace hvd::python
