#pragma once

#include <functional>
#include <string>

#include "ops/cuda/stream.h"

namespace hvd::core {

/// The stream on which the framework would now queue the calling thread's work for that GPU.
using StreamSource = std::function<ops::cuda::Stream(int gpu)>;

/// Where a thread of the application is.
struct CallSite {
  /// "train.py:31", or empty.
  std::string line;
  /// Whether other threads are at work that might submit later.
  bool has_company = false;
};

/// What an adapter can tell of the program that it serves. Any member may be empty.
struct Application {
  /// Whether the calling thread works for one that waits for it, as autograd's threads do.
  std::function<bool()> is_helper_thread;
  /// Called on a thread that has been waiting for a while.
  std::function<CallSite()> locate;
  /// The stacks of its threads. Called on any thread, and must return within about a second.
  std::function<std::string()> stacks;
};

}  // namespace hvd::core
