#include "ops/base/file.h"

#include <fcntl.h>

#include <array>

namespace hvd::ops {

std::string read_file(const std::filesystem::path& path) {
  const File file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string contents;
  std::array<char, 4096> block{};
  for (ssize_t size = 0; file.is_open() && (size = read(file.get(), block.data(), block.size())) > 0;) {
    contents.append(block.data(), static_cast<size_t>(size));
  }
  return contents;
}

}  // namespace hvd::ops
