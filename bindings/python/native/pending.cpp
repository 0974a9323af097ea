#include "bindings/python/native/pending.h"

#include <pybind11/stl.h>

#include "bindings/python/native/buffers.h"
#include "bindings/python/native/capsules.h"
#include "bindings/python/native/torch_allocator.h"

namespace hvd::python {
namespace {

py::object steal_or_throw(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

PyObject* truth(bool value) { return value ? Py_True : Py_False; }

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

/// The runtime's memory goes back by the protocol that `model` came by.
py::object export_like(const py::object& model, ops::OwnedTensor made) {
  return PyCapsule_CheckExact(model.ptr()) ? to_capsule(std::move(made)) : to_memoryview(std::move(made));
}

void warn_in_python(const std::string& text) {
  if (PyErr_WarnEx(PyExc_RuntimeWarning, text.c_str(), 1) != 0) throw py::error_already_set();
}

}  // namespace

template <class... Objects>
py::object Pending::call(ArrayFunction function, Objects... objects) const {
  const std::array<PyObject*, sizeof...(objects)> arguments{objects...};
  PyObject* callable = PyTuple_GET_ITEM(functions_.ptr(), static_cast<Py_ssize_t>(function));
  return steal_or_throw(PyObject_Vectorcall(callable, arguments.data(), arguments.size(), nullptr));
}

Pending::Pending(std::shared_ptr<Session> session, py::handle functions, int form, py::handle arrays,
                 py::handle out, core::Collective&& collective)
    : session_(std::move(session)),
      functions_(py::reinterpret_borrow<py::object>(functions)),
      direct_(PyTuple_GET_ITEM(functions.ptr(), static_cast<Py_ssize_t>(ArrayFunction::kDirectAccess))),
      form_(form),
      kind_(collective.kind),
      destination_(destination_of(collective, out)) {
  take_inputs(arrays);
  if (destination_ == Destination::kOut) take_outputs(out);
  collective.inputs.reserve(slots_.size());
  for (Slot& slot : slots_) collective.inputs.push_back(view_input(slot.input, collective));
  if (slots_.size() > 1) move_numbers_to_gpu(collective);
  for (Slot& slot : slots_) {
    if (destination_ == Destination::kAllocated) {
      allocate_output(slot, collective);
    } else if (destination_ == Destination::kOut) {
      collective.outputs.push_back(view_output(slot.output, slot.input, collective));
    }
  }
  if (leaves_arrays_to_user() && uses_arrays_later(collective)) {
    hold_arrays(/*with_inputs=*/!core::copies_inputs(collective));
  }
  const auto schedule = has(kWait) ? core::Schedule::kOnWait : core::Schedule::kNow;
  operation_ = session_->runtime().submit(std::move(collective), schedule);
}

Pending::~Pending() {  // NOLINT(bugprone-exception-escape)
  if (!uses_tensors(*operation_)) return;
  py::list kept;
  for (const Slot& slot : slots_) {
    for (const Operand* operand : {&slot.input, &slot.output}) {
      if (operand->memory) kept.append(operand->memory);
      if (operand->hold) kept.append(operand->hold);
    }
  }
  session_->keep_alive(operation_, std::move(kept));
}

bool Pending::poll() {
  if (!session_->runtime().poll(*operation_)) return false;
  if (has_holds_) call_holds("release");
  return true;
}

py::object Pending::wait(std::optional<core::Duration> timeout) {
  wait_for_operation(timeout);
  session_->release_orphans();
  if (std::exchange(is_claimed_, true)) return py::none();
  try {
    if (has_holds_) call_holds("release");
    if (has_holds_) call_holds("check");
    if (!operation_->warning.empty()) warn_in_python(std::exchange(operation_->warning, {}));
    return finish();
  } catch (const py::error_already_set&) {
    is_claimed_ = false;  // After Ctrl-C in an array function, the caller may wait again.
    throw;
  }
}

Pending::Destination Pending::destination_of(const core::Collective& collective, py::handle out) const {
  const auto is_root = [&] { return collective.root == session_->runtime().placement().rank; };
  if (kind_ == core::Kind::kSend || (kind_ == core::Kind::kReduce && !is_root()))
    return Destination::kNowhere;
  if (has(kInPlace)) return Destination::kInput;
  if (!out.is_none() && (kind_ != core::Kind::kGather || is_root())) return Destination::kOut;
  return core::keeps_shape(kind_) ? Destination::kAllocated : Destination::kAdopted;
}

void Pending::take_inputs(py::handle arrays) {
  if (has(kSingle)) {
    single_.input.given = py::reinterpret_borrow<py::object>(arrays);
    slots_ = {&single_, 1};
    return;
  }
  for (const py::handle array : arrays) {
    group_.emplace_back().input.given = py::reinterpret_borrow<py::object>(array);
  }
  slots_ = group_;
}

void Pending::take_outputs(py::handle out) {
  if (has(kSingle)) {
    single_.output.given = py::reinterpret_borrow<py::object>(out);
    return;
  }
  const py::list outputs(py::reinterpret_borrow<py::object>(out));
  if (outputs.size() != slots_.size()) {
    fail(core::ErrorCode::kInvalidArgument, "out has ", outputs.size(), " tensors, but the group has ",
         slots_.size(), ". Pass one for each input.");
  }
  for (size_t i = 0; i < slots_.size(); ++i) slots_[i].output.given = outputs[i];
}

ops::Tensor Pending::view(Operand& operand, bool is_written, const core::Collective& collective) const {
  if (std::optional<ops::Tensor> view = direct_.view(operand.given)) {
    operand.memory = operand.given;
    return std::move(*view);
  }
  const bool reduces = core::reduces(kind_);
  const auto export_array = [&] {
    operand.memory = call(ArrayFunction::kExport, operand.array().ptr(), truth(reduces));
    return view_exported(operand.memory, is_written);
  };
  if (std::optional<ops::Tensor> view = export_array()) return std::move(*view);
  const py::object op = reduces ? py::int_(static_cast<int>(collective.op)) : py::object(py::none());
  const bool is_scaled = collective.prescale != 1.0 || collective.postscale != 1.0;
  operand.converted =
      call(ArrayFunction::kConvert, operand.given.ptr(), truth(is_written), op.ptr(), truth(is_scaled));
  return addressable(export_array());
}

void Pending::move_numbers_to_gpu(core::Collective& collective) {
  const auto on_gpu = std::ranges::find(collective.inputs, ops::Device::kCuda, &ops::Tensor::device);
  if (on_gpu == collective.inputs.end()) return;
  const py::object& model = slots_[on_gpu - collective.inputs.begin()].input.given;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Operand& input = slots_[i].input;
    if (!input.converted || collective.inputs[i].device == ops::Device::kCuda) continue;
    input.converted = call(ArrayFunction::kMoveBeside, input.converted.ptr(), model.ptr());
    collective.inputs[i] = view(input, /*is_written=*/false, collective);
  }
}

ops::Tensor Pending::view_input(Operand& input, const core::Collective& collective) const {
  // The in-place all-reduce and broadcast take whatever Horovod's take, and so are not checked as outputs.
  const bool is_output = has(kInPlace) && (kind_ == core::Kind::kReceive || kind_ == core::Kind::kReduce);
  return is_output ? view_output(input, input, collective) : view(input, has(kInPlace), collective);
}

ops::Tensor Pending::view_output(Operand& output, const Operand& input,
                                 const core::Collective& collective) const {
  call(ArrayFunction::kCheckOutput, output.given.ptr(), input.array().ptr());
  return view(output, /*is_written=*/true, collective);
}

void Pending::allocate_output(Slot& slot, core::Collective& collective) const try {
  if (collective.lacks_memory) return;
  const py::tuple pair = call(ArrayFunction::kAllocate, slot.input.array().ptr());
  slot.output.given = pair[0];
  slot.output.memory = pair[1];
  collective.outputs.push_back(addressable(view_exported(slot.output.memory, /*is_written=*/true)));
} catch (const py::error_already_set& error) {
  PyObject* out_of_memory = torch_out_of_memory_error();
  if (out_of_memory == nullptr || !error.matches(out_of_memory)) throw;
  collective.lacks_memory = true;
  collective.outputs.clear();
  for (Slot& other : slots_) other.output.given = other.output.memory = py::object();
}

/// Whether the runtime may still be at work when an asynchronous call has returned.
bool Pending::uses_arrays_later(const core::Collective& collective) const {
  if (session_->runtime().placement().size > 1 || core::is_point_to_point(kind_)) return true;
  return !collective.inputs.empty() && collective.inputs[0].device != core::Device::kCpu;
}

void Pending::hold(Operand& operand, bool is_written) {
  py::object hold = call(ArrayFunction::kHold, operand.array().ptr(), truth(is_written));
  if (hold.is_none()) return;
  operand.hold = std::move(hold);
  has_holds_ = true;
}

void Pending::hold_arrays(bool with_inputs) {
  for (Slot& slot : slots_) {
    if (with_inputs) hold(slot.input, destination_ == Destination::kInput);
    if (destination_ == Destination::kOut) hold(slot.output, /*is_written=*/true);
  }
}

void Pending::call_holds(const char* method) const {
  for (const Slot& slot : slots_) {
    if (slot.input.hold) slot.input.hold.attr(method)();
    if (slot.output.hold) slot.output.hold.attr(method)();
  }
}

void Pending::wait_for_operation(std::optional<core::Duration> timeout) {
  try {
    if (timeout) {
      const py::gil_scoped_release no_gil;
      session_->runtime().wait_for(*operation_, *timeout, check_signals());
    } else {
      session_->wait(*operation_);
    }
  } catch (const py::error_already_set&) {
    // After Ctrl-C, a blocking call stays pending while the program goes on.
    if (!leaves_arrays_to_user()) hold_arrays(/*with_inputs=*/true);
    throw;
  } catch (const core::Error& error) {
    if (has_holds_ && error.code() != core::ErrorCode::kTimeout) call_holds("release");
    throw;
  }
}

py::object Pending::finish_writing(const Operand& operand) const {
  if (operand.converted) {
    call(ArrayFunction::kCopyBack, operand.given.ptr(), operand.converted.ptr());
  } else {
    call(ArrayFunction::kMarkWritten, steal_or_throw(PyTuple_Pack(1, operand.given.ptr())).ptr());
  }
  return operand.given;
}

py::object Pending::adopt(Slot& slot, ops::OwnedTensor& made) const {
  if (slot.input.is_direct()) return direct_.adopt(std::move(made));
  if (!slot.output.memory) slot.output.memory = export_like(slot.input.memory, std::move(made));
  return call(ArrayFunction::kAdopt, slot.output.memory.ptr(), slot.input.array().ptr());
}

py::object Pending::result_of(size_t index) {
  Slot& slot = slots_[index];
  switch (destination_) {
    case Destination::kInput: return finish_writing(slot.input);
    case Destination::kOut: return finish_writing(slot.output);
    case Destination::kAllocated:
      if (!slot.input.converted) return slot.output.given;
      return call(ArrayFunction::kRestore, slot.input.given.ptr(), slot.output.given.ptr());
    case Destination::kAdopted: return adopt(slot, operation_->results.at(index));
    case Destination::kNowhere: break;
  }
  return has(kInPlace) ? slot.input.given : py::none();
}

py::object Pending::finish() {
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!slots_[i].result) slots_[i].result = result_of(i);
  }
  if (kind_ == core::Kind::kAlltoall) return py::make_tuple(slots_[0].result, operation_->received_splits);
  if (kind_ == core::Kind::kReceive) return py::int_(operation_->value);
  if (has(kSingle)) return single_.result;
  py::list results;
  for (const Slot& slot : slots_) results.append(slot.result);
  return results;
}

py::object allocate_like(py::object memory) {
  ops::Tensor model = addressable(view_exported(memory, /*is_written=*/false));
  return export_like(memory, ops::OwnedTensor(model.dtype, std::move(model.shape)));
}

}  // namespace hvd::python
