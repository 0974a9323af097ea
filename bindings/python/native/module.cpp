#include <pybind11/stl.h>

#include "bindings/python/native/application.h"
#include "bindings/python/native/buffers.h"
#include "bindings/python/native/capsules.h"
#include "bindings/python/native/graph/calls.h"
#include "bindings/python/native/graph/tensorflow_ops.h"
#include "bindings/python/native/graph/xla_handlers.h"
#include "bindings/python/native/session.h"
#include "bindings/python/native/torch_allocator.h"
#include "core/check_build.h"
#include "ops/ccl/loader.h"
#include "ops/cpu/checksum.h"

namespace hvd::python {
namespace {

void bind_errors(py::module_& module) {
  // Never released: a translation may be needed until the interpreter ends.
  static PyObject* internal_error = PyErr_NewExceptionWithDoc(
      "hvdcpp._native.HorovodInternalError", "A collective failed: ranks disagreed, or one of them is gone.",
      PyExc_RuntimeError, nullptr);
  module.attr("HorovodInternalError") = py::handle(internal_error);
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const core::Error& error) {
      PyObject* type = nullptr;
      if (error.code() == core::ErrorCode::kInvalidArgument) type = PyExc_ValueError;
      if (error.code() == core::ErrorCode::kOutOfMemory) type = torch_out_of_memory_error();
      py::set_error(type != nullptr ? type : internal_error, error.what());
    }
  });
}

uint64_t checksum(const py::list& capsules) {
  uint64_t sum = 0;
  for (const ops::Tensor& tensor : view_capsules(capsules)) sum = ops::cpu::checksum(tensor, sum);
  return sum;
}

/// For hvdbench, which calls oneCCL itself. Returns the library's path and its description.
py::tuple prepare_ccl(int local_rank, int local_size, bool spans_hosts) {
  const ops::ccl::Api& api = ops::ccl::load();
  ops::ccl::configure(api, {local_rank, local_size, spans_hosts});
  return py::make_tuple(api.path, ops::ccl::description(api));
}

py::list probe_backends() {
  py::list rows;
  for (const core::Finding& finding : core::probe_backends()) {
    rows.append(py::make_tuple(finding.name, finding.available, finding.detail));
  }
  return rows;
}

}  // namespace
}  // namespace hvd::python

PYBIND11_MODULE(_native, module) {
  using hvd::core::Compression;
  hvd::python::bind_errors(module);
  hvd::python::bind_application(module);
  hvd::python::bind_torch_allocator(module);
  hvd::python::bind_buffers(module);
  hvd::python::bind_session(module);
  hvd::python::bind_submit(module);
  hvd::python::bind_group(module);
  hvd::python::bind_reducer(module);
  hvd::python::graph::bind_calls(module);
  hvd::python::graph::bind_tensorflow(module);
  hvd::python::graph::bind_comparison(module);
  hvd::python::xla::bind_handlers(module);
  module.def("checksum", &hvd::python::checksum);
  module.def("prepare_ccl", &hvd::python::prepare_ccl);
  module.def("probe_backends", &hvd::python::probe_backends);
  module.attr("AS_IS") = static_cast<int>(Compression::kNone);
  module.attr("AS_FLOAT16") = static_cast<int>(Compression::kFloat16);
  module.attr("AS_BFLOAT16") = static_cast<int>(Compression::kBFloat16);
  module.attr("AS_INT8") = static_cast<int>(Compression::kInt8);
}
