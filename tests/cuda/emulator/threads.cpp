// Puts every new thread of the process, and every sleep of hvdcpp's own code, into the trace of the host.

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <ctime>
#include <string_view>

#include "tests/cuda/emulator/control.h"
#include "tests/cuda/emulator/device.h"

namespace {

template <class Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

bool is_in_hvdcpp(const void* code) {
  Dl_info found{};
  if (dladdr(code, &found) == 0 || found.dli_fname == nullptr) return false;
  const std::string_view path = found.dli_fname;
  const std::string_view file = path.substr(path.rfind('/') + 1);
  return file.starts_with("libhvdcpp") || file.starts_with("_native");
}

/// The buffer pool's thread sleeps by the clock, whatever the program does.
bool is_timer_thread() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return std::string_view(name.data()) == "hvd-spares";
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*start)(void*),
                              void* argument) noexcept {
  hvd::emulator::trace(hvd::emulator::kHost, "new thread");
  return next_definition<decltype(pthread_create)>("pthread_create")(thread, attributes, start, argument);
}

extern "C" int nanosleep(const timespec* duration, timespec* rest) {
  if (is_in_hvdcpp(__builtin_return_address(0)) && !is_timer_thread())
    hvd::emulator::trace(hvd::emulator::kHost, "sleep");
  return next_definition<decltype(nanosleep)>("nanosleep")(duration, rest);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
