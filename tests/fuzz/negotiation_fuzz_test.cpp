#include <gtest/gtest.h>

#include "tests/fuzz/negotiation_target.h"

namespace hvd::test::fuzz {
namespace {

constexpr int kSeeds = 1500;

TEST(NegotiationFuzz, SenselessMessagesTakeEffectOrAreRefused) {
  size_t decisions = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    ASSERT_NO_THROW(decisions += run(Babbler(seed).input()).decisions) << "seed " << seed;
  }
  EXPECT_GT(decisions, size_t{kSeeds}) << "the inputs no longer get past the decoder";
}

TEST(NegotiationFuzz, DamagedMessagesTakeEffectOrAreRefused) {
  int refused = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    std::string input = Babbler(seed).input();
    for (int hits = 1 + random.below(3); hits > 0; --hits) {
      const auto byte = static_cast<char>(random.below(2) == 0 ? random.below(4) : random.below(256));
      input.replace(random.below(input.size()), random.below(2), random.below(2), byte);
    }
    ASSERT_NO_THROW(refused += run(input).was_refused ? 1 : 0) << "seed " << seed;
  }
  EXPECT_GT(refused, kSeeds / 2);
}

}  // namespace
}  // namespace hvd::test::fuzz
