#pragma once

#include <string>

namespace hvd::ops::cuda {

/// An NVTX range on this thread. Nsight shows it together with the kernels that were launched within it.
class NvtxRange {
 public:
  /// `describe` gives the range's name, and is called only while a profiler listens.
  template <class Describe>
  explicit NvtxRange(const Describe& describe) : open_(is_heard()) {
    if (open_) push(describe());
  }
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
  ~NvtxRange() {
    if (open_) pop();
  }

 private:
  static bool is_heard();
  static void push(const std::string& name);
  static void pop();

  bool open_;
};

}  // namespace hvd::ops::cuda
