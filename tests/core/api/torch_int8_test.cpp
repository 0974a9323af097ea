#include <hvdcpp/torch.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <sstream>

#include "tensors.h"

namespace hvd::test {
namespace {

/// These run on one host, and with two ranks on one host and the third on another.
class Int8 : public OnThreeRanks {
 protected:
  using Plain = torch::optim::SGD;

  static DistributedOptions int8() { return {.compression = Compression::kInt8}; }
  static at::Tensor new_weight() { return torch::zeros({5000}, torch::requires_grad()); }

  static at::Tensor gradient_of(int of_rank, int step) {
    torch::manual_seed(3 * step + of_rank);
    return torch::randn({5000});
  }

  /// Returns the reduced gradient.
  std::vector<double> train(auto& optimizer, const at::Tensor& weight, int step) const {
    optimizer.zero_grad();
    (weight * gradient_of(rank, step)).sum().backward();
    optimizer.step();
    return values(weight.grad());
  }

  /// Rank 2 is the first of its host only if there are two.
  bool spans_hosts() {
    int local_rank[] = {runtime.local_rank()};
    runtime.broadcast(local_rank, 2);
    return local_rank[0] == 0;
  }
};

TEST_F(Int8, RoundsOnlyBetweenHostsAndItsErrorsDoNotAddUp) {
  const at::Tensor weight = new_weight();
  DistributedOptimizer optimizer(runtime, Plain({weight}, 1), int8());
  at::Tensor exact = torch::zeros({5000});
  for (int step = 0; step < 50; ++step) {
    train(optimizer, weight, step);
    exact -= (gradient_of(0, step) + gradient_of(1, step) + gradient_of(2, step)) / 3;
  }
  const auto error = (weight - exact).abs().max().item<double>();
  EXPECT_LT(error, 0.025);
  EXPECT_EQ(error > 1e-4, spans_hosts());
}

TEST_F(Int8, EachRanksOwnArchiveResumesBitForBit) {
  const at::Tensor weight = new_weight();
  DistributedOptimizer optimizer(runtime, Plain({weight}, 1), int8());
  train(optimizer, weight, 0);
  std::stringstream file;
  torch::save(optimizer, file);
  const std::vector<double> expected = train(optimizer, weight, 1);

  const at::Tensor other = new_weight();
  Plain plain({other}, 1);
  DistributedOptimizer resumed(runtime, plain, int8());
  torch::load(resumed, file);
  std::stringstream second_file;
  torch::save(resumed, second_file);
  EXPECT_EQ(train(resumed, other, 1), expected);
  torch::load(optimizer, second_file);
  EXPECT_EQ(train(optimizer, weight, 1), expected);

  std::stringstream older;
  torch::save(plain, older);
  torch::load(optimizer, older);
  EXPECT_EQ(train(optimizer, weight, 1) != expected, spans_hosts());
}

TEST_F(Int8, TakesNoResidualFromAnotherRank) {
  const at::Tensor weight = new_weight();
  DistributedOptimizer optimizer(runtime, Plain({weight}, 1), int8());
  train(optimizer, weight, 0);
  broadcast_optimizer_state(runtime, optimizer);
  torch::serialize::OutputArchive saved;
  optimizer.save(saved);
  std::stringstream file;
  saved.save_to(file);
  torch::serialize::InputArchive archive;
  archive.load_from(file);
  EXPECT_EQ(std::ranges::count(archive.keys(), "hvdcpp_residuals"), spans_hosts() && rank == 0 ? 1 : 0);
}

TEST_F(Int8, RefusesOtherOpsThanAverageAndSum) {
  EXPECT_THAT(message_of<InvalidArgumentError>([&] {
                const DistributedOptimizer optimizer(runtime, Plain({new_weight()}, 1),
                                                     {.op = Op::kMax, .compression = Compression::kInt8});
              }),
              HasSubstr("int8 compression works with Average and Sum"));
}

}  // namespace
}  // namespace hvd::test
