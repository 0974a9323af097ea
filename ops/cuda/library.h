#pragma once

#include <dlfcn.h>

#include <string>

#include "ops/base/error.h"

namespace hvd::ops::cuda {

/// A vendor's shared library. It is never unloaded, since its threads may outlive its users.
class Library {
 public:
  /// A bare file name finds the copy that the process has loaded already, and else the system's.
  explicit Library(std::string path) : path_(std::move(path)), handle_(dlopen(path_.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) fail(ErrorCode::kUnsupported, dlerror());
  }

  template <class Function>
  Function* find(const char* symbol) const {
    if (void* address = dlsym(handle_, symbol)) return reinterpret_cast<Function*>(address);
    fail(ErrorCode::kUnsupported, path_, " is too old: it has no ", symbol);
  }

 private:
  std::string path_;
  void* handle_;
};

/// A function of a library, found when this is constructed.
template <class Result, class... Args>
struct Symbol {
  Symbol(const Library& library, const char* name) : name(name), call(library.find<Result(Args...)>(name)) {}

  const char* name;
  Result (*call)(Args...);
};

}  // namespace hvd::ops::cuda
