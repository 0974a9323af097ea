#include <gtest/gtest.h>

#include "tests/fuzz/pmi_target.h"

namespace hvd::test::pmi_fuzz {
namespace {

TEST(PmiFuzz, SenselessAndDamagedCommandsAreAnsweredOrCloseTheirConnection) {
  constexpr int kSeeds = 600;
  size_t answers = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    std::string input = commands(seed);
    for (int hits = random.below(4); hits > 0; --hits) {
      input.replace(random.below(input.size()), random.below(2), random.below(3),
                    static_cast<char>(random.below(256)));
    }
    ASSERT_NO_THROW(answers += run(input)) << "seed " << seed;
  }
  EXPECT_GT(answers, size_t{kSeeds} / 2) << "the inputs no longer get past the parser";
}

}  // namespace
}  // namespace hvd::test::pmi_fuzz
