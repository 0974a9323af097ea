#pragma once

#include <hvdcpp/torch.h>
#include <torch/nn/module.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include "tensors.h"

namespace hvd::test {

using torch::optim::Optimizer;
using torch::optim::SGD;

struct Model : torch::nn::Module {
  explicit Model(uint64_t seed = 0) {
    torch::manual_seed(seed);
    for (const char* name : {"first", "second", "rare", "unused"}) {
      register_parameter(name, randn({4, 4}, at::kDouble) / 2);
    }
    register_buffer("statistics", randn({2}));
  }

  at::Tensor weight(const char* name) const { return named_parameters()[name]; }

  /// The mean over some rows of a step's batch of 12. Only its row 0 uses "rare".
  at::Tensor loss(int step, int64_t first_row, int64_t rows) const {
    torch::manual_seed(step);
    const at::Tensor inputs = randn({12, 4}, at::kDouble).narrow(0, first_row, rows);
    at::Tensor total = inputs.mm(weight("first")).tanh().mm(weight("second")).sub(1).square().sum();
    if (first_row == 0) total = total + inputs[0].matmul(weight("rare")).square().sum();
    return total / rows;
  }

  std::vector<double> flat() const { return values(torch::stack(parameters())); }
};

/// A rank's rows of the batch, or all of them.
struct Share {
  int64_t first = 0;
  int64_t rows = 12;
};

inline auto is_near(const std::vector<double>& expected) {
  return testing::Pointwise(testing::DoubleNear(1e-10), expected);
}

class Training : public OnThreeRanks {
 protected:
  /// A bucket for each weight, so that buckets leave during backward.
  static void SetUpTestSuite() { setenv("HOROVOD_FUSION_THRESHOLD", "128", 1); }
  static void TearDownTestSuite() { unsetenv("HOROVOD_FUSION_THRESHOLD"); }

  static SGD sgd(const Model& model) {
    return SGD(model.parameters(), torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.1));
  }

  /// Runs `loop` wrapped on this rank's rows, and plain on all rows, and expects the same weights.
  void expect_as_one_process(const std::function<void(Model&, Optimizer&, Share)>& loop,
                             const DistributedOptions& options = {}) {
    Model alone;
    SGD plain = sgd(alone);
    loop(alone, plain, {});

    Model model(rank);
    broadcast_parameters(runtime, model, 0);
    DistributedOptimizer optimizer(runtime, sgd(model), options);
    loop(model, optimizer, own);

    EXPECT_THAT(model.flat(), is_near(alone.flat()));
    EXPECT_NE(model.flat(), Model().flat());
    EXPECT_FALSE(model.weight("unused").grad().defined());
    const at::Tensor weights = torch::stack(model.parameters()).detach();
    EXPECT_EQ(values(broadcast(runtime, weights, 0)), values(weights));
  }

  const Share own{rank * 4L, 4};
};

inline void clip(const Model& model) {
  EXPECT_GT(torch::nn::utils::clip_grad_norm_(model.parameters(), 0.5), 0.5);
}

}  // namespace hvd::test
