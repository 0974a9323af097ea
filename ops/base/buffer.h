#pragma once

#include <cstddef>
#include <memory>

namespace hvd::ops {

/// Uninitialised host memory, aligned for vector instructions. Any thread may free it.
///
/// Faulting fresh pages in costs several times more than filling them, so a loop's large blocks are reused.
/// Those that nobody has asked for go back to the system within a second.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size);

  std::byte* data() const { return memory_.get(); }
  size_t size() const { return memory_.get_deleter().size; }

 private:
  struct Release {
    size_t size;
    size_t padding;  ///< Before the aligned memory of a small block.
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Release> memory_;
};

}  // namespace hvd::ops
