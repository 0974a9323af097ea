// The checksums by which ranks compare their weights and gradients.

#include <hvdcpp/torch.h>

#include "tensors.h"

namespace hvd::test {
namespace {

TEST(Digest, TellsWeightsApartWhateverTheirLayout) {
  const auto digest = [](const at::Tensor& weight) { return values(detail::digests({weight}, 200)[0]); };
  const at::Tensor weight = randn({16, 32});
  EXPECT_EQ(digest(weight).size(), 3);
  EXPECT_EQ(digest(weight), digest(weight.t().contiguous().t()));
  EXPECT_NE(digest(weight), digest(weight.flip(0)));
  EXPECT_NE(digest(ones({512}, at::kBFloat16)), digest(zeros({512}, at::kBFloat16)));
}

TEST(Digest, DoesNotDependOnTheOtherWeights) {
  std::vector<at::Tensor> weights;
  for (const int64_t rows : {1, 0, 150, 3, 50, 2}) {
    for (const at::ScalarType dtype : {at::kFloat, at::kHalf})
      weights.push_back(randn({rows, 3}).to(dtype).t());
  }
  const std::vector<at::Tensor> together = detail::digests(weights, 200);
  for (size_t i = 0; i < weights.size(); ++i) {
    std::vector<at::Tensor> sums;
    for (const at::Tensor& part : detail::bits_of(weights[i]).flatten().split(200))
      sums.push_back(part.sum(at::kLong));
    EXPECT_TRUE(together[i].equal(at::stack(sums).cpu())) << "weight " << i;
  }
}

TEST(Digest, OfGradientsShowsEditsThatAPlainSumWouldMiss) {
  const at::Tensor half = randn({2048}).to(at::kDouble);
  const at::Tensor gradient = at::cat({half, half * -2});
  const int64_t before = detail::mixed_sum({half, gradient});
  EXPECT_EQ(detail::mixed_sum({half, gradient.clone()}), before);
  EXPECT_NE(detail::mixed_sum({half, -gradient}), before);
  EXPECT_NE(detail::mixed_sum({half, gradient / 2}), before);
}

/// test_embedding.py compares what it records with the digests of Python's adapter.
TEST(Digest, HasOneSumForEachChunk) {
  const at::Tensor weight = arange((1 << 22) + 8).remainder(251).sub(100).div(8);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kComplexFloat}) {
    const at::Tensor sums = detail::digests({weight.to(dtype)})[0];
    EXPECT_EQ(sums.numel(), dtype == at::kComplexFloat ? 3 : 2);
    RecordProperty(detail::find_dtype(weight.to(dtype))->name,
                   c10::str(at::IntArrayRef(sums.data_ptr<int64_t>(), sums.numel())));
  }
}

}  // namespace
}  // namespace hvd::test
