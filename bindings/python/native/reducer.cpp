#include <pybind11/stl.h>

#include "bindings/python/native/capsules.h"
#include "bindings/python/native/session.h"
#include "core/training/optimizer_registry.h"

// The training code is called with the GIL held, and releases it whenever it waits. Its state is guarded by a
// lock of its own, whose rules are in core/training/training_lock.h.
namespace hvd::python {
namespace {

using core::Indices;
using core::OptimizerRegistry;
using core::RegisteredOptimizer;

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

  void hook(Indices parameters) override { self_.attr("hook")(to_list(parameters)); }
  std::vector<int> forms(Indices parameters) override {
    return self_.attr("forms")(to_list(parameters)).cast<std::vector<int>>();
  }
  std::unique_ptr<core::Loan> lend(Indices parameters, bool in_pass) override {
    return std::make_unique<PythonLoan>(self_.attr("lend")(to_list(parameters), in_pass));
  }
  void reduce_sparse(size_t parameter, int sparse_dims, const std::string& name) override {
    self_.attr("reduce_sparse")(parameter, sparse_dims, name);
  }
  void make_sparse(size_t parameter, int sparse_dims) override {
    self_.attr("make_sparse")(parameter, sparse_dims);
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
  void note(Indices parameters) override { self_.attr("note")(to_list(parameters)); }
  Change change(bool may_read) override {
    return static_cast<Change>(self_.attr("change")(may_read).cast<int>());
  }
  uint64_t hyperparameters() override { return self_.attr("hyperparameters")().cast<int64_t>(); }
  /// Python sets this attribute when it prints an uncaught exception.
  bool ends_in_good_order() override { return PySys_GetObject("last_value") == nullptr; }
  std::unique_ptr<core::Loan> lend_weights() override {
    return std::make_unique<PythonLoan>(self_.attr("lend_weights")());
  }
  bool weights_were_edited() override { return self_.attr("weights_were_edited")().cast<bool>(); }

 private:
  py::object self_;
};

/// A function for autograd that calls `hook()`. Hooks run for every parameter in every pass, so it is a bare
/// C function: a Python frame and pybind11's dispatch would double what one costs.
template <class Hook>
py::object make_hook(const char* name, Hook hook) {
  const PyCFunction call = [](PyObject* capsule, PyObject* /*tensor*/) -> PyObject* {
    try {
      (*static_cast<Hook*>(PyCapsule_GetPointer(capsule, nullptr)))();
      Py_RETURN_NONE;
    } catch (...) {
      py::detail::try_translate_exceptions();
      return nullptr;
    }
  };
  static PyMethodDef definition{name, call, METH_O, nullptr};
  const py::capsule state(new Hook(std::move(hook)), [](void* own) { delete static_cast<Hook*>(own); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, state.ptr()));
}

py::object ready_hook(std::shared_ptr<RegisteredOptimizer> optimizer, size_t parameter, py::object passes) {
  return make_hook("report_gradient",
                   [optimizer = std::move(optimizer), parameter, passes = std::move(passes)] {
                     static PyObject* const kIsWatched = PyUnicode_InternFromString("is_watched");
                     if (py::getattr(passes, kIsWatched).ptr() != Py_True) passes.attr("watch")();
                     optimizer->on_ready(parameter);
                   });
}

/// Calls `prepare(optimizer, parameter)` in the rare case that there is anything to do.
py::object guard_hook(std::shared_ptr<RegisteredOptimizer> optimizer, size_t parameter, py::object prepare) {
  return make_hook("guard_gradient",
                   [optimizer = std::move(optimizer), parameter, prepare = std::move(prepare)] {
                     if (optimizer->needs_preparation(parameter)) prepare(optimizer, parameter);
                   });
}

std::shared_ptr<OptimizerRegistry> make_registry(const std::shared_ptr<Session>& session) {
  // The function holds the session, which keeps the runtime alive for as long as the registry lives.
  const auto without_gil = [session](const core::Blocking::Wait& wait) {
    const py::gil_scoped_release no_gil;
    wait();
  };
  const auto warn = [](const std::string& text) {
    if (PyErr_WarnEx(PyExc_RuntimeWarning, text.c_str(), 1) != 0) throw py::error_already_set();
  };
  auto registry = std::make_shared<OptimizerRegistry>(session->runtime(),
                                                      core::Blocking{without_gil, check_signals()}, warn);
  session->set_optimizers(registry);
  return registry;
}

void check_optimizer_options(int op, double predivide, int passes_per_step) {
  core::check_options(
      {.op = static_cast<core::ReduceOp>(op), .predivide = predivide, .passes_per_step = passes_per_step});
}

void check_compression(int compression, int op, const std::vector<std::string>& devices) {
  const core::ReducerOptions options{.op = static_cast<core::ReduceOp>(op),
                                     .compression = static_cast<core::Compression>(compression)};
  core::check_options(options);
  for (const std::string& device : devices) core::check_device(options.compression, device);
}

/// `capsules` holds one contiguous float32 tensor.
std::span<float> floats_in(const py::list& capsules) {
  const core::Tensor tensor = view_capsules(capsules).at(0);
  if (tensor.dtype != core::DType::kFloat32 || tensor.device != core::Device::kCpu ||
      !ops::is_dense(tensor)) {
    throw py::type_error("a residual is a contiguous float32 tensor on the CPU");
  }
  return {reinterpret_cast<float*>(tensor.data), tensor.size_bytes() / sizeof(float)};
}

bool get_residual(RegisteredOptimizer& optimizer, uintptr_t key, const py::list& out) {
  return optimizer.residuals().of(key)->copy_to(floats_in(out));
}

void set_residual(RegisteredOptimizer& optimizer, uintptr_t key, const py::list& values) {
  optimizer.residuals().of(key)->assign(values.empty() ? std::span<float>() : floats_in(values));
}

std::shared_ptr<RegisteredOptimizer> register_optimizer(std::shared_ptr<OptimizerRegistry> registry, int set,
                                                        int op, double predivide, int passes_per_step,
                                                        int compression, bool sparse_as_dense,
                                                        std::string class_name, std::string compression_name,
                                                        bool is_sharded) {
  const core::ReducerOptions options{.op = static_cast<core::ReduceOp>(op),
                                     .predivide = predivide,
                                     .passes_per_step = passes_per_step,
                                     .compression = static_cast<core::Compression>(compression),
                                     .sparse_as_dense = sparse_as_dense};
  return std::make_shared<RegisteredOptimizer>(
      std::move(registry), set,
      core::OptimizerInfo{options, std::move(class_name), std::move(compression_name), is_sharded});
}

/// An adapter's `export` that only calls `to_dlpack`, with no Python frame for each array.
py::object native_export(py::object to_dlpack) {
  return py::cpp_function([to_dlpack = std::move(to_dlpack)](py::handle array, py::handle /*reduces*/) {
    return to_dlpack(array);
  });
}

/// The fields of core::ParameterInfo, in their order.
using ParameterRow = std::tuple<uintptr_t, std::string, size_t, std::string, std::string, int>;

void connect_optimizer(RegisteredOptimizer& optimizer, const std::vector<ParameterRow>& rows,
                       py::object gradients) {
  std::vector<core::ParameterInfo> parameters;
  parameters.reserve(rows.size());
  for (const auto& [key, name, bytes, dtype_and_shape, device, group] : rows) {
    parameters.push_back({key, name, bytes, dtype_and_shape, device, group});
  }
  optimizer.connect(parameters, std::make_unique<PythonGradients>(std::move(gradients)));
}

}  // namespace

void bind_reducer(py::module_& module) {
  using core::TrainingPhase;
  using py::arg;
  module.def("check_optimizer_options", &check_optimizer_options);
  module.def("check_compression", &check_compression);
  module.def("native_export", &native_export);

  py::class_<OptimizerRegistry, std::shared_ptr<OptimizerRegistry>>(module, "OptimizerRegistry")
      .def(py::init(&make_registry))
      .def("before_pass", &OptimizerRegistry::before_pass)
      .def("end_pass", &OptimizerRegistry::end_pass)
      .def("abandon_pass", &OptimizerRegistry::abandon_pass)
      .def("close", &OptimizerRegistry::close);

  py::class_<RegisteredOptimizer, std::shared_ptr<RegisteredOptimizer>>(module, "RegisteredOptimizer")
      .def(py::init(&register_optimizer), arg("registry"), arg("process_set"), py::kw_only(), arg("op"),
           arg("predivide"), arg("passes_per_step"), arg("compression"), arg("sparse_as_dense"),
           arg("class_name"), arg("compression_name"), arg("is_sharded"))
      .def("connect", &connect_optimizer)
      .def("close", &RegisteredOptimizer::close)
      .def("ready_hook", &ready_hook)
      .def("guard_hook", &guard_hook)
      .def("get_residual", &get_residual)
      .def("set_residual", &set_residual)
      .def("needs_preparation", &RegisteredOptimizer::needs_preparation)
      .def("before_accumulation", &RegisteredOptimizer::before_accumulation)
      .def("set_syncing", &RegisteredOptimizer::set_syncing)
      .def("set_passes_per_step", &RegisteredOptimizer::set_passes_per_step)
      .def("restart_pass_count", &RegisteredOptimizer::restart_pass_count)
      .def("on_zero_grad", &RegisteredOptimizer::on_zero_grad)
      .def("synchronize_after_closure", &RegisteredOptimizer::synchronize_after_closure)
      .def("end_step_with_closure", &RegisteredOptimizer::end_step_with_closure)
      .def("synchronize", [](RegisteredOptimizer& self) { self.synchronize(TrainingPhase::kSynchronize); })
      .def("prepare_step", [](RegisteredOptimizer& self) { self.synchronize(TrainingPhase::kStep); });
}

}  // namespace hvd::python
