#include <pybind11/stl.h>

#include "bindings/python/native/capsules.h"
#include "bindings/python/native/session.h"
#include "core/training/reducer_group.h"

// The reducer runs with the GIL held, which serialises its callers, and lets go of it only while it waits.
namespace hvd::python {
namespace {

using core::GradientReducer;
using core::Indices;
using core::ReducerGroup;

py::list to_list(Indices indices) {
  py::list list(indices.size());
  for (size_t i = 0; i < indices.size(); ++i) list[i] = indices[i];
  return list;
}

class PythonLoan final : public core::Loan {
 public:
  explicit PythonLoan(py::object loan) : loan_(std::move(loan)) {}

  std::vector<core::Tensor> tensors() override { return view_capsules(loan_.attr("capsules")); }
  void settle() override { loan_.attr("settle")(); }

 private:
  py::object loan_;
};

class PythonGradients final : public core::Gradients {
 public:
  explicit PythonGradients(py::object self) : self_(std::move(self)) {}

  std::vector<int> forms(Indices parameters) override {
    return self_.attr("forms")(to_list(parameters)).cast<std::vector<int>>();
  }
  std::unique_ptr<core::Loan> lend(Indices parameters, bool in_pass) override {
    return std::make_unique<PythonLoan>(self_.attr("lend")(to_list(parameters), in_pass));
  }
  void reduce_sparse(size_t parameter, int sparse_dims, const std::string& name) override {
    self_.attr("reduce_sparse")(parameter, sparse_dims, name);
  }
  bool is_final(size_t parameter) override { return self_.attr("is_final")(parameter).cast<bool>(); }
  std::vector<size_t> replaced() override { return self_.attr("replaced")().cast<std::vector<size_t>>(); }
  void guard(Indices parameters) override { self_.attr("guard")(to_list(parameters)); }
  void set_aside(size_t parameter) override { self_.attr("set_aside")(parameter); }
  void put_back(size_t parameter) override { self_.attr("put_back")(parameter); }
  void scale(size_t parameter, double factor) override { self_.attr("scale")(parameter, factor); }
  uint64_t checksum() override { return self_.attr("checksum")().cast<uint64_t>(); }
  void remember() override { self_.attr("remember")(); }
  bool is_remembered(size_t parameter) override {
    return self_.attr("is_remembered")(parameter).cast<bool>();
  }
  std::unique_ptr<core::Loan> lend_weights() override {
    return std::make_unique<PythonLoan>(self_.attr("lend_weights")());
  }
  bool weights_were_edited() override { return self_.attr("weights_were_edited")().cast<bool>(); }
  std::string name_of(size_t parameter) override {
    return self_.attr("name_of")(parameter).cast<std::string>();
  }

 private:
  py::object self_;
};

/// The autograd hook that reports one gradient. It runs for every parameter in every pass, so it is a bare C
/// function: a Python frame and pybind11's dispatch would double what a hook costs.
struct ReadyHook {
  std::shared_ptr<GradientReducer> reducer;
  size_t parameter;
  py::object passes;

  static PyObject* call(PyObject* capsule, PyObject* /*parameter*/) try {
    static PyObject* const kIsWatched = PyUnicode_InternFromString("is_watched");
    const auto& self = *static_cast<ReadyHook*>(PyCapsule_GetPointer(capsule, nullptr));
    if (self.passes.attr(kIsWatched).ptr() != Py_True) self.passes.attr("watch")();
    self.reducer->on_ready(self.parameter);
    Py_RETURN_NONE;
  } catch (...) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }

  static py::object make(std::shared_ptr<GradientReducer> reducer, size_t parameter, py::object passes) {
    static PyMethodDef definition{"report_gradient", call, METH_O, nullptr};
    const py::capsule state(new ReadyHook{std::move(reducer), parameter, std::move(passes)},
                            [](void* hook) { delete static_cast<ReadyHook*>(hook); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, state.ptr()));
  }
};

std::unique_ptr<ReducerGroup> make_group(const std::shared_ptr<Session>& session, int set) {
  // Every copy of the poll shares the session, and so keeps the runtime that it refers to.
  const auto wait = [session](core::Operation& operation) { session->wait(operation); };
  return std::make_unique<ReducerGroup>(core::Poll(session->runtime(), set, wait));
}

std::shared_ptr<GradientReducer> add_reducer(ReducerGroup& group, const Terms& terms,
                                             const std::vector<size_t>& sizes, int op, double predivide,
                                             int compression, py::object gradients) {
  const core::ReducerOptions options{.op = static_cast<core::ReduceOp>(op),
                                     .predivide = predivide,
                                     .compression = static_cast<core::Compression>(compression)};
  int64_t id = 0;
  {
    const py::gil_scoped_release no_gil;
    id = group.agree_on(to_terms(terms), options, check_signals());
  }
  return group.add(id, sizes, options, std::make_unique<PythonGradients>(std::move(gradients)));
}

}  // namespace

void bind_reducer(py::module_& module) {
  py::class_<GradientReducer, std::shared_ptr<GradientReducer>>(module, "Reducer")
      .def("inherit", [](GradientReducer& self, const GradientReducer& old,
                         const std::vector<int64_t>& previous) { self.inherit(old, previous); })
      .def("set_syncing", &GradientReducer::set_syncing)
      .def("set_passes_per_step", &GradientReducer::set_passes_per_step)
      .def("restart", &GradientReducer::restart)
      .def("on_zero_grad", &GradientReducer::on_zero_grad)
      .def("needs_preparation", &GradientReducer::needs_preparation)
      .def("before_accumulation", &GradientReducer::before_accumulation)
      .def("ready_hook", &ReadyHook::make);

  using Reducers = const std::vector<GradientReducer*>&;
  py::class_<ReducerGroup>(module, "ReducerGroup")
      .def(py::init(&make_group))
      .def("add", &add_reducer)
      .def("end_pass", &ReducerGroup::end_pass)
      .def("abandon_pass", &ReducerGroup::abandon_pass)
      .def("synchronize", [](ReducerGroup& self, Reducers reducers) { self.synchronize(reducers); })
      .def("step", [](ReducerGroup& self, Reducers reducers) { self.step(reducers); });
}

}  // namespace hvd::python
