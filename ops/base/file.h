#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>
#include <utility>

#include "ops/base/text.h"

namespace hvd::ops {

/// Owns a file descriptor.
class File {
 public:
  File() = default;
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (is_open()) close(descriptor_);
  }

  int get() const { return descriptor_; }
  bool is_open() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

/// The contents; empty if the file cannot be read.
std::string read_file(const std::filesystem::path& path);

}  // namespace hvd::ops
