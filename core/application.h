#pragma once

#include <functional>
#include <string>

#include "ops/cuda/stream.h"

/// The callbacks by which an adapter tells the runtime about the program that it serves. None is called while
/// the lock of the pending operations or of the driver's seat is held, so they may take the GIL.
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

/// Any member may be empty.
struct Application {
  /// Whether the calling thread works for one that waits for it, as autograd's threads do. Every submission
  /// from another thread than the first calls it, so it must be quick.
  std::function<bool()> is_helper_thread;
  /// Whether a framework runs graphs in this process, whose nodes may submit from any thread and at any time.
  /// It must be as quick.
  std::function<bool()> runs_graphs;
  /// Called on a thread that has been waiting for a while.
  std::function<CallSite()> locate;
  /// The stacks of the program's threads. The driver calls it, so it must return within about a second even
  /// if it cannot get the GIL.
  std::function<std::string()> stacks;
};

}  // namespace hvd::core
