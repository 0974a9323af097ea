// Session.submit: the one way from a framework's arrays to the runtime and back. It knows no framework, and
// calls the adapter's array functions, which hvdcpp/_core/collectives.py documents.

#include <pybind11/stl.h>

#include <optional>
#include <span>

#include "bindings/python/native/buffers.h"
#include "bindings/python/native/capsules.h"
#include "bindings/python/native/session.h"

namespace hvd::python {
namespace {

/// The flags of a call's form.
enum Form : int {
  kWait = 1,     ///< Returns the result, and not a Pending.
  kInPlace = 2,  ///< Writes the results into the inputs.
  kSingle = 4,   ///< Takes and gives one array, and not a list.
  /// Returns a Pending, which hvdcpp's own code waits for at once. Its arrays therefore need no holds.
  kWaitNext = 8,
};

/// Positions in the tuple of an adapter's array functions.
enum class ArrayFunction : uint8_t {
  kExport,
  kConvert,
  kAllocate,
  kAdopt,
  kMarkWritten,
  kCopyBack,
  kRestore,
  kHold,
  kCount
};

py::object steal_or_throw(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

/// One array of a call, and everything that must stay alive for it.
struct Slot {
  py::object given;
  /// The copy that travels in place of `given`, if the runtime cannot address that.
  py::object converted;
  py::object result;
  /// Each is a capsule or a memoryview, and holds its array's memory in place.
  py::object input_memory;
  py::object output_memory;
  /// Keeps the input's memory from being freed, should its array get other memory. Null if nothing has to.
  py::object hold;

  const py::object& input() const { return converted ? converted : given; }
};

/// A view of an exported array, or none if the runtime cannot address it. A buffer is replaced by a
/// memoryview, which stops its owner from resizing it.
std::optional<ops::Tensor> view_exported(py::object& memory, bool is_written) {
  if (PyCapsule_CheckExact(memory.ptr())) return view_capsule(memory);
  if (memory.is_none()) return std::nullopt;
  memory = steal_or_throw(PyMemoryView_FromObject(memory.ptr()));
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(memory.ptr());
  if (is_written && buffer.readonly != 0) {
    fail(core::ErrorCode::kInvalidArgument,
         "hvdcpp cannot write a result into a read-only array. Pass a writable copy, or call the form "
         "without the trailing underscore, which returns a new array.");
  }
  return view_buffer(buffer);
}

ops::Tensor addressable(std::optional<ops::Tensor> view) {
  if (view) return std::move(*view);
  fail(core::ErrorCode::kInvalidArgument,
       "hvdcpp cannot send a buffer whose elements are misaligned or byte-swapped. Pass a contiguous copy.");
}

/// A submitted collective, with its arrays.
class Pending {
 public:
  Pending(std::shared_ptr<Session> session, py::handle functions, int form, py::handle arrays,
          core::Collective&& collective)
      : session_(std::move(session)),
        functions_(py::reinterpret_borrow<py::object>(functions)),
        form_(form),
        kind_(collective.kind) {
    take(arrays);
    collective.inputs.reserve(slots_.size());
    for (Slot& slot : slots_) {
      collective.inputs.push_back(view_input(slot, collective));
      if (keeps_shape() && !has(kInPlace)) collective.outputs.push_back(allocate_output(slot));
    }
    if (leaves_arrays_to_user() && uses_inputs_later(collective)) hold_inputs();
    const auto schedule = has(kWait) ? core::Schedule::kOnWait : core::Schedule::kNow;
    operation_ = session_->runtime().submit(std::move(collective), schedule);
  }
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;

  ~Pending() {  // NOLINT(bugprone-exception-escape): out of memory here, nothing could be kept safe.
    if (!uses_tensors(*operation_)) return;
    py::list memory;
    for (const Slot& slot : slots_) {
      memory.append(slot.input_memory);
      if (slot.output_memory) memory.append(slot.output_memory);
      if (slot.hold) memory.append(slot.hold);
    }
    session_->keep_alive(operation_, std::move(memory));
  }

  bool poll() {
    if (!session_->runtime().poll(*operation_)) return false;
    if (has_holds_) call_holds("release");
    return true;
  }

  /// Returns the result to the first caller that gets it, and None to any other. The result of an alltoall
  /// is a pair: the array, and a list of the rows that came from each member.
  py::object wait() {
    wait_for_operation();
    session_->release_orphans();
    if (std::exchange(is_claimed_, true)) return py::none();
    try {
      if (has_holds_) call_holds("release");
      if (has_holds_) call_holds("check");
      if (!operation_->warning.empty()) warn(std::exchange(operation_->warning, {}));
      return finish();
    } catch (const py::error_already_set&) {
      is_claimed_ = false;  // After Ctrl-C in an array function, the caller may wait again.
      throw;
    }
  }

 private:
  bool has(Form flag) const { return (form_ & flag) != 0; }
  bool leaves_arrays_to_user() const { return !has(kWait) && !has(kWaitNext); }
  bool keeps_shape() const { return core::keeps_shape(kind_); }

  static void warn(const std::string& text) {
    if (PyErr_WarnEx(PyExc_RuntimeWarning, text.c_str(), 1) != 0) throw py::error_already_set();
  }

  void wait_for_operation() try { session_->wait(*operation_); } catch (const py::error_already_set&) {
    // After Ctrl-C, a blocking call stays pending while the program goes on.
    if (!leaves_arrays_to_user()) hold_inputs();
    throw;
  } catch (const core::Error&) {
    if (has_holds_) call_holds("release");
    throw;
  }

  /// Whether the runtime will touch the inputs after an asynchronous call has returned.
  bool uses_inputs_later(const core::Collective& collective) const {
    if (session_->runtime().placement().size > 1) return !core::copies_inputs(collective);
    return !collective.inputs.empty() && collective.inputs[0].device != core::Device::kCpu;
  }

  void hold_inputs() {
    for (Slot& slot : slots_) {
      py::object hold = call(ArrayFunction::kHold, slot.input().ptr(), has(kInPlace) ? Py_True : Py_False);
      if (hold.is_none()) continue;
      slot.hold = std::move(hold);
      has_holds_ = true;
    }
  }

  void call_holds(const char* method) const {
    for (const Slot& slot : slots_) {
      if (slot.hold) slot.hold.attr(method)();
    }
  }

  template <class... Objects>
  py::object call(ArrayFunction function, Objects... objects) const {
    const std::array<PyObject*, sizeof...(objects)> arguments{objects...};
    PyObject* callable = PyTuple_GET_ITEM(functions_.ptr(), static_cast<Py_ssize_t>(function));
    return steal_or_throw(PyObject_Vectorcall(callable, arguments.data(), arguments.size(), nullptr));
  }

  void take(py::handle arrays) {
    if (has(kSingle)) {
      single_.given = py::reinterpret_borrow<py::object>(arrays);
      slots_ = {&single_, 1};
      return;
    }
    for (const py::handle array : arrays) group_.push_back({py::reinterpret_borrow<py::object>(array)});
    slots_ = group_;
  }

  ops::Tensor view_input(Slot& slot, const core::Collective& collective) const {
    const bool reduces = kind_ == core::Kind::kAllreduce || kind_ == core::Kind::kReducescatter;
    const auto export_input = [&] {
      slot.input_memory = call(ArrayFunction::kExport, slot.input().ptr(), reduces ? Py_True : Py_False);
      return view_exported(slot.input_memory, has(kInPlace));
    };
    if (std::optional<ops::Tensor> view = export_input()) return std::move(*view);
    const py::object op = reduces ? py::int_(static_cast<int>(collective.op)) : py::object(py::none());
    const bool is_scaled = collective.prescale != 1.0 || collective.postscale != 1.0;
    slot.converted = call(ArrayFunction::kConvert, slot.given.ptr(), has(kInPlace) ? Py_True : Py_False,
                          op.ptr(), is_scaled ? Py_True : Py_False);
    return addressable(export_input());
  }

  ops::Tensor allocate_output(Slot& slot) const {
    const py::tuple pair = call(ArrayFunction::kAllocate, slot.input().ptr());
    slot.result = pair[0];
    slot.output_memory = pair[1];
    return addressable(view_exported(slot.output_memory, /*is_written=*/true));
  }

  void finish_in_place(Slot& slot) const {
    if (slot.converted) {
      call(ArrayFunction::kCopyBack, slot.given.ptr(), slot.converted.ptr());
    } else {
      call(ArrayFunction::kMarkWritten, steal_or_throw(PyTuple_Pack(1, slot.given.ptr())).ptr());
    }
    slot.result = slot.given;
  }

  /// The runtime's memory goes back by the protocol that the input came by.
  void adopt(Slot& slot, ops::OwnedTensor& made) const {
    if (!slot.output_memory) {
      const bool is_capsule = PyCapsule_CheckExact(slot.input_memory.ptr());
      slot.output_memory = is_capsule ? to_capsule(std::move(made)) : to_memoryview(std::move(made));
    }
    slot.result = call(ArrayFunction::kAdopt, slot.output_memory.ptr(), slot.input().ptr());
  }

  /// Gives a new result the form in which its input was given.
  void restore(Slot& slot) const {
    slot.result = call(ArrayFunction::kRestore, slot.given.ptr(), slot.result.ptr());
    slot.converted = {};
  }

  py::object finish() {
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (slots_[i].converted && keeps_shape() && !has(kInPlace)) restore(slots_[i]);
      if (slots_[i].result) continue;
      if (keeps_shape()) {
        finish_in_place(slots_[i]);
      } else {
        adopt(slots_[i], operation_->results.at(i));
      }
    }
    if (kind_ == core::Kind::kAlltoall) return py::make_tuple(slots_[0].result, operation_->received_splits);
    if (has(kSingle)) return single_.result;
    py::list results;
    for (const Slot& slot : slots_) results.append(slot.result);
    return results;
  }

  std::shared_ptr<Session> session_;
  py::object functions_;
  int form_;
  core::Kind kind_;
  /// `slots_` is one of these two. Most calls have a single array, which then needs no allocation.
  Slot single_;
  std::vector<Slot> group_;
  std::span<Slot> slots_;
  core::Handle operation_;
  bool has_holds_ = false;
  bool is_claimed_ = false;
};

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
    kRoot,
    kSplits,
    kToleratesJoin,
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
    if (PyLong_CheckExact(argument)) {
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

  static core::Collective collective_from(Arguments arguments) {
    const int op = read_int(arguments[kOp], "op", "Average, Sum, Adasum, Min, Max or Product");
    if (op < 0 || op > static_cast<int>(core::ReduceOp::kProduct)) {
      fail(core::ErrorCode::kInvalidArgument, "op is ", op, ". Use Average, Sum, Min, Max or Product.");
    }
    return {.kind = static_cast<core::Kind>(read_int(arguments[kKind], "kind", "a kind")),
            .name = read_name(arguments[kName]),
            .set = read_int(arguments[kSet], "the process set", "a registered one"),
            .op = static_cast<core::ReduceOp>(op),
            .prescale = read_factor(arguments[kPrescale], "prescale_factor"),
            .postscale = read_factor(arguments[kPostscale], "postscale_factor"),
            .root = read_int(arguments[kRoot], "root_rank", "the global rank of a member"),
            .splits = read_splits(arguments[kSplits]),
            .tolerates_join = arguments[kToleratesJoin] == Py_True};
  }

  static py::object submit(std::shared_ptr<Session> session, Arguments arguments) {
    PyObject* functions = arguments[kFunctions];
    if (!PyTuple_Check(functions) || PyTuple_GET_SIZE(functions) != static_cast<int>(ArrayFunction::kCount)) {
      throw py::type_error("submit takes a tuple of 8 array functions");
    }
    const int form = read_int(arguments[kForm], "form", "a form");
    if ((form & kWait) != 0) {
      return Pending(std::move(session), functions, form, arguments[kArrays], collective_from(arguments))
          .wait();
    }
    return py::cast(std::make_unique<Pending>(std::move(session), functions, form, arguments[kArrays],
                                              collective_from(arguments)));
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

/// Row-major host memory with the dtype and shape of a capsule or a buffer, by the same protocol.
py::object allocate_like(py::object memory) {
  ops::Tensor model = addressable(view_exported(memory, /*is_written=*/false));
  ops::OwnedTensor made(model.dtype, std::move(model.shape));
  return PyCapsule_CheckExact(memory.ptr()) ? to_capsule(std::move(made)) : to_memoryview(std::move(made));
}

}  // namespace

void bind_submit(py::module_& module) {
  SubmitMethod::add_to(module.attr("Session"));
  py::class_<Pending>(module, "Pending").def("poll", &Pending::poll).def("wait", &Pending::wait);
  module.def("allocate_like", &allocate_like);
  module.attr("ASYNC") = 0;
  module.attr("WAIT") = static_cast<int>(kWait);
  module.attr("WAIT_NEXT") = static_cast<int>(kWaitNext);
  module.attr("IN_PLACE") = static_cast<int>(kInPlace);
  module.attr("SINGLE") = static_cast<int>(kSingle);
  module.attr("ALLREDUCE") = static_cast<int>(core::Kind::kAllreduce);
  module.attr("ALLGATHER") = static_cast<int>(core::Kind::kAllgather);
  module.attr("BROADCAST") = static_cast<int>(core::Kind::kBroadcast);
  module.attr("ALLTOALL") = static_cast<int>(core::Kind::kAlltoall);
  module.attr("REDUCESCATTER") = static_cast<int>(core::Kind::kReducescatter);
}

}  // namespace hvd::python
