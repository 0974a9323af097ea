#pragma once

#include <pthread.h>
#include <pybind11/pybind11.h>

#include <array>
#include <future>

#include "core/options.h"
#include "ops/base/thread.h"

/// What the runtime may ask about the Python program. hvdcpp/_core/call_sites.py has the answers.
namespace hvd::python {

inline bool is_autograd_thread() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return std::string_view(name.data()).starts_with("pt_autograd");
}

inline core::CallSite locate_caller() {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::tuple found = pybind11::module_::import("hvdcpp._core.call_sites").attr("locate")();
  return {found[0].cast<std::string>(), found[1].cast<bool>()};
}

/// On a thread of its own, since a rank that hangs in native code may never let go of the GIL.
inline std::string python_stacks() {
  const auto promise = std::make_shared<std::promise<std::string>>();
  std::future<std::string> stacks = promise->get_future();
  if (Py_IsInitialized() == 0) return "";
  ops::start_thread("hvd-stacks", [promise] {
    const pybind11::gil_scoped_acquire gil;
    try {
      promise->set_value(
          pybind11::module_::import("hvdcpp._core.call_sites").attr("stacks")().cast<std::string>());
    } catch (const std::exception&) {
      promise->set_value("");
    }
  }).detach();
  return stacks.wait_for(std::chrono::milliseconds(500)) == std::future_status::ready ? stacks.get() : "";
}

inline core::Application python_application() { return {is_autograd_thread, locate_caller, python_stacks}; }

}  // namespace hvd::python
