// Two ranks that ask for a second runtime while their first one uses MPI.

#include <hvdcpp/hvdcpp.h>

#include <array>
#include <cstdio>

namespace {

int count_ranks(hvd::Runtime& runtime) {
  std::array count = {1};
  runtime.allreduce(count, {.op = hvd::Op::kSum});
  return count[0];
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): that fails the test, as it should.
  {
    hvd::Runtime first({.backend = hvd::Backend::kMpi});
    try {
      const hvd::Runtime second({.backend = hvd::Backend::kMpi});
    } catch (const hvd::UnsupportedError& error) {
      std::printf("refused: %s\n", error.what());
    }
    hvd::Runtime on_shared_memory({.backend = hvd::Backend::kAuto});
    std::printf("side by side: %d %d\n", count_ranks(first), count_ranks(on_shared_memory));
  }
  hvd::Runtime next({.backend = hvd::Backend::kMpi});
  std::printf("afterwards: %d\n", count_ranks(next));
}
