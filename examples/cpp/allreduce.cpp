// Estimates pi: each rank integrates its share of 4 / (1 + x^2), and an all-reduce adds the shares up.
//
//     hvdrun -np 4 ./allreduce

#include <hvdcpp/hvdcpp.h>

#include <cstdio>
#include <span>

int main() try {
  hvd::Runtime runtime;

  constexpr int kStrips = 1'000'000;
  double area = 0;
  for (int strip = runtime.rank(); strip < kStrips; strip += runtime.size()) {
    const double x = (strip + 0.5) / kStrips;
    area += 4 / (1 + x * x) / kStrips;
  }
  runtime.allreduce(std::span(&area, 1), {.op = hvd::Op::kSum, .name = "area"});

  std::printf("rank %d of %d: pi is %.9f\n", runtime.rank(), runtime.size(), area);
} catch (const hvd::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
