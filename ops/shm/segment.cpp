#include "ops/shm/segment.h"

#include <sys/mman.h>

#include "ops/base/error.h"

namespace hvd::ops::shm {
namespace {

std::string describe(size_t size) { return cat((size + 1023) >> 10, " KiB of shared memory"); }

}  // namespace

size_t Segment::size_for(size_t members) {
  return members * (kSlotCount * kSlotSize + sizeof(Member)) + sizeof(SharedState) +
         members * members * (sizeof(PipeHeader) + kPipeSize);
}

File Segment::create(int members) {
  const size_t size = size_for(members);
  if (!is_file_size_allowed(size)) fail_system(cat("create ", describe(size)), EFBIG);
  File file(memfd_create("hvdcpp", MFD_CLOEXEC));
  if (!file.is_open() || ftruncate(file.get(), static_cast<off_t>(size)) != 0) {
    const int error = errno;
    fail_system(cat("create ", describe(size)), error);
  }
  return file;
}

Segment::Segment(const File& file, int members) : count_(members) {
  void* memory = mmap(nullptr, size_for(count_), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) {
    const int error = errno;
    fail_system(cat("map ", describe(size_for(count_))), error);
  }
  // Forked workers must neither keep the memory alive nor be able to damage it.
  madvise(memory, size_for(count_), MADV_DONTFORK);
  base_ = static_cast<std::byte*>(memory);
}

Segment::~Segment() { munmap(base_, size_for(count_)); }

}  // namespace hvd::ops::shm
