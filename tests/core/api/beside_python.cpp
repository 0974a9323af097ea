// The C++ ranks of a job whose other ranks run Python. test_embedding.py has their side.

#include <hvdcpp/hvdcpp.h>

#include <array>
#include <cstdio>

int main() {  // NOLINT(bugprone-exception-escape): that fails the test, as it should.
  hvd::Runtime runtime({.process_sets = {{0, 1}}});
  const auto own = static_cast<float>(runtime.rank());

  std::array average = {own};
  std::array pair_sum = {own + 1};
  std::array roots = {own};
  runtime.allreduce(average);
  if (const hvd::ProcessSet& pair = runtime.initial_process_sets()[0]; pair.included()) {
    runtime.allreduce(pair_sum, {.op = hvd::Op::kSum, .name = "pair", .process_set = pair});
  }
  runtime.broadcast(roots, 1);
  const hvd::Tensor all = runtime.allgather(std::span(&own, 1));
  std::printf("C++ %g %g %g %g\n", average[0], pair_sum[0], roots[0], all.span<float>().back());
}
