#include "core/engine/executor.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <numeric>

#include "ops/shm/shm_backend.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

Floats adasum_over_ranks(core::Runtime& runtime, Floats values) {
  core::Collective collective = sum_of(values);
  collective.op = core::ReduceOp::kAdasum;
  perform(runtime, std::move(collective));
  return values;
}

Floats wave_of(int rank, size_t length) {
  Floats values(length);
  for (size_t i = 0; i < length; ++i) values[i] = 0.5F + std::sin(static_cast<float>((i + 1) * (rank + 1)));
  return values;
}

/// The definition, for `count` ranks from `first` on.
Floats adasum_of_waves(int first, int count, size_t length) {
  if (count == 1) return wave_of(first, length);
  Floats a = adasum_of_waves(first, count / 2, length);
  const Floats b = adasum_of_waves(first + count / 2, count / 2, length);
  const auto dot = [](const Floats& x, const Floats& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
  };
  const double of_a = 1 - dot(a, b) / (2 * dot(a, a));
  const double of_b = 1 - dot(a, b) / (2 * dot(b, b));
  for (size_t i = 0; i < length; ++i) a[i] = static_cast<float>(of_a * a[i] + of_b * b[i]);
  return a;
}

TEST(Adasum, RanksCombineAsATreeOfNeighbours) {
  for (const int size : {1, 2, 4, 8}) {
    on_ranks(size, [&](core::Runtime& runtime, int rank) {
      for (const size_t length : {3, 1001}) {
        EXPECT_THAT(adasum_over_ranks(runtime, wave_of(rank, length)),
                    testing::Pointwise(testing::FloatNear(1e-5), adasum_of_waves(0, size, length)));
      }
    });
  }
}

TEST(Adasum, AddsWhatIsOrthogonalAndAveragesWhatIsParallel) {
  on_ranks(4, [](core::Runtime& runtime, int rank) {
    Floats unit(4);
    unit[rank] = static_cast<float>(rank);
    EXPECT_EQ(adasum_over_ranks(runtime, unit), (Floats{0, 1, 2, 3}));
    EXPECT_EQ(adasum_over_ranks(runtime, {static_cast<float>(1 << rank), 0}), (Floats{3.75, 0}));
  });
}

TEST(Adasum, TheMembersOfATeamAreAveragedFirst) {
  on_hosts(4, [](ops::shm::LocalPeers& host, int rank) {
    const auto members = ops::RankSet::range(0, 4);
    const core::SetContext group{
        {members}, 0, rank, std::make_unique<ops::shm::ShmBackend>(host, members, 0)};
    Floats values = std::array{Floats{2, 1}, Floats{2, 2}, Floats{0, -1}, Floats{0, 0}}[rank];
    const ops::Tensor tensor = view_of(values);
    group.adasum(rank % 2)->allreduce(std::array{ops::Piece{tensor.data, tensor.data, tensor.size_bytes()}},
                                      {});
    EXPECT_EQ(values, (Floats{1.25, 0.75}));
  });
}

}  // namespace
}  // namespace hvd::test
