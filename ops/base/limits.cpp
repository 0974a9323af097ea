#include "ops/base/limits.h"

#include <sys/resource.h>

#include <cerrno>

#include "ops/base/text.h"

namespace hvd::ops {
namespace {

rlim_t limit_of(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

std::string describe(int resource, char flag, std::string_view subject, bool is_in_bytes) {
  const rlim_t limit = limit_of(resource);
  if (limit == RLIM_INFINITY) return "";
  return cat(" `ulimit -", std::string(1, flag), "` limits ", subject, " to ",
             is_in_bytes ? cat(limit >> 10, " KiB") : cat(limit), "; raise that limit.");
}

std::string memory_limits() {
  return describe(RLIMIT_AS, 'v', "this process's address space", /*is_in_bytes=*/true) +
         describe(RLIMIT_DATA, 'd', "this process's data", /*is_in_bytes=*/true);
}

}  // namespace

std::string limits_behind(int error) {
  switch (error) {
    case ENOMEM: return memory_limits();
    case EAGAIN: {  // A new thread needs address space for its stack.
      const std::string memory = memory_limits();
      return memory.empty() ? describe(RLIMIT_NPROC, 'u', "this user's threads", /*is_in_bytes=*/false)
                            : memory;
    }
    case EFBIG:
      return describe(RLIMIT_FSIZE, 'f', "each file, and so shared memory too,", /*is_in_bytes=*/true);
    case EMFILE: return describe(RLIMIT_NOFILE, 'n', "this process's open files", /*is_in_bytes=*/false);
    default: return "";
  }
}

bool is_file_size_allowed(size_t bytes) { return bytes <= limit_of(RLIMIT_FSIZE); }

}  // namespace hvd::ops
