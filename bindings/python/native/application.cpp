#include "bindings/python/native/application.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <future>

#include "bindings/python/native/graph/calls.h"
#include "bindings/python/native/torch_allocator.h"
#include "ops/base/thread.h"

namespace hvd::python {
namespace {

namespace py = pybind11;

/// A list of the prefixes of helper threads' names. It only grows, and its nodes are never freed, so it can
/// be read with no lock.
struct HelperPrefix {
  std::string text;
  const HelperPrefix* next;
};
std::atomic<const HelperPrefix*> helper_prefixes = nullptr;

/// The GIL keeps two callers apart.
void add_helper_threads(std::string prefix) {
  helper_prefixes = new HelperPrefix{std::move(prefix), helper_prefixes};
}

/// The runtime may call this on every submit and with its own mutex held, so it must never take the GIL.
bool is_helper_thread() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  for (const HelperPrefix* prefix = helper_prefixes; prefix != nullptr; prefix = prefix->next) {
    if (std::string_view(name.data()).starts_with(prefix->text)) return true;
  }
  return false;
}

/// Never released, since a stream may be needed until the interpreter ends.
py::object& stream_source() {
  static auto* const kSource = new py::object;
  return *kSource;
}

ops::cuda::Stream current_stream(int gpu) {
  const py::gil_scoped_acquire gil;
  if (!stream_source()) return nullptr;
  return static_cast<ops::cuda::Stream>(PyLong_AsVoidPtr(py::int_(stream_source()(gpu)).ptr()));
}

py::module_ call_sites() { return py::module_::import("hvdcpp._core.call_sites"); }

core::CallSite locate_caller() {
  const py::gil_scoped_acquire gil;
  const py::tuple found = call_sites().attr("locate")();
  return {found[0].cast<std::string>(), found[1].cast<bool>()};
}

/// The stacks are taken on a new thread, since a rank that hangs in native code may never release the GIL.
std::string python_stacks() {
  const auto promise = std::make_shared<std::promise<std::string>>();
  std::future<std::string> stacks = promise->get_future();
  if (Py_IsInitialized() == 0) return "";
  ops::start_thread("hvd-stacks", [promise] {
    const py::gil_scoped_acquire gil;
    try {
      promise->set_value(call_sites().attr("stacks")().cast<std::string>());
    } catch (const std::exception&) {
      promise->set_value("");
    }
  }).detach();
  return stacks.wait_for(std::chrono::milliseconds(500)) == std::future_status::ready ? stacks.get() : "";
}

}  // namespace

void describe_application(core::Options& options) {
  options.current_stream = current_stream;
  options.gpu_allocator = allocate_from_torch;
  options.application = {is_helper_thread, graph::is_in_use, locate_caller, python_stacks};
}

void bind_application(py::module_& module) {
  module.def("add_helper_threads", &add_helper_threads);
  module.def("set_stream_source", [](py::function source) { stream_source() = std::move(source); });
}

}  // namespace hvd::python
