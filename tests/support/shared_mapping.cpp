// ThreadSanitizer tracks memory by address, so it sees neither races nor synchronisation between two mappings
// of one file. The linker's --wrap sends mmap and munmap here, where ranks in one process get the same one.

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace {

struct SharedMapping {
  dev_t device;
  ino_t inode;
  void* address;
  int users;
};

std::mutex mappings_mutex;
std::vector<SharedMapping> mappings;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

void* __real_mmap(void* hint, size_t size, int protection, int flags, int file, off_t offset);
int __real_munmap(void* address, size_t size);

void* __wrap_mmap(void* hint, size_t size, int protection, int flags, int file, off_t offset) {
  struct stat status {};
  if ((flags & MAP_SHARED) == 0 || offset != 0 || fstat(file, &status) != 0) {
    return __real_mmap(hint, size, protection, flags, file, offset);
  }
  const std::scoped_lock lock(mappings_mutex);
  for (SharedMapping& mapping : mappings) {
    if (mapping.device != status.st_dev || mapping.inode != status.st_ino) continue;
    ++mapping.users;
    return mapping.address;
  }
  void* address = __real_mmap(hint, size, protection, flags, file, offset);
  if (address != MAP_FAILED) mappings.push_back({status.st_dev, status.st_ino, address, 1});
  return address;
}

int __wrap_munmap(void* address, size_t size) {
  const std::scoped_lock lock(mappings_mutex);
  if (const auto mapping = std::ranges::find(mappings, address, &SharedMapping::address);
      mapping != mappings.end()) {
    if (--mapping->users > 0) return 0;
    mappings.erase(mapping);
  }
  return __real_munmap(address, size);
}
}
// NOLINTEND(readability-identifier-naming)
