#include "ops/base/waiter.h"

#include <gtest/gtest.h>

#include "ops/cpu/cores.h"

namespace hvd::ops {
namespace {

TEST(Waiter, ACallerLeavesTheCoreOfAnotherRankAndKeepsItsAffinity) {
  const cpu_set_t before = cpu::affinity();
  Doorbell own;
  Doorbell neighbour;
  neighbour.enter();
  Waiter waiter(own, /*crowded=*/false);
  waiter.set_neighbours({&neighbour});
  int shared = -1;

  waiter.spin_briefly([&] {
    if (shared < 0) neighbour.set_core(shared = own.core());
    return false;
  });

  EXPECT_EQ(own.core() != shared, CPU_COUNT(&before) > 1);
  const cpu_set_t after = cpu::affinity();
  EXPECT_TRUE(CPU_EQUAL(&before, &after));
}

}  // namespace
}  // namespace hvd::ops
