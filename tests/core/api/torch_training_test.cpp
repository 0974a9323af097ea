// The gradients and weights that DistributedOptimizer gives, for each kind of training loop.

#include <torch/optim/lbfgs.h>
#include <torch/optim/schedulers/step_lr.h>

#include <chrono>
#include <thread>

#include "training.h"

namespace hvd::test {
namespace {

using torch::autograd::AutogradContext;

void accumulate_and_clip(Model& model, Optimizer& optimizer, Share share) {
  torch::optim::StepLR schedule(optimizer, 2, 0.5);
  for (int step = 0; step < 5; ++step) {
    optimizer.zero_grad();
    for (const int half : {0, 1})
      (model.loss(step, share.first + half * share.rows / 2, share.rows / 2) / 2).backward();
    clip(model);
    optimizer.step();
    schedule.step();
  }
}

TEST_F(Training, UnusedParametersAccumulationAndClippingGiveTheWeightsOfOneProcess) {
  expect_as_one_process(accumulate_and_clip, {.backward_passes_per_step = 2});
}

TEST_F(Training, AccumulationNeedNotBeDeclared) { expect_as_one_process(accumulate_and_clip); }

TEST_F(Training, SumCountsAnAccumulatedGradientOnce) {
  expect_as_one_process(
      [](Model& model, Optimizer& optimizer, Share share) {
        for (int step = 0; step < 4; ++step) {
          optimizer.zero_grad(/*set_to_none=*/step % 2 == 0);
          for (const int pass : {0, 9})
            (model.loss(step + pass, share.first, share.rows) * share.rows / 24).backward();
          optimizer.step();
        }
      },
      {.op = Op::kSum});
}

TEST_F(Training, ParametersMayBeUnfrozenOrAddedLater) {
  const auto loop = [](Model& model, Optimizer& optimizer, Share share) {
    for (int step = 0; step < 5; ++step) {
      if (step == 2) model.weight("first").requires_grad_(true);
      if (step == 3) optimizer.add_param_group({{model.weight("second").requires_grad_(true)}});
      optimizer.zero_grad();
      model.loss(step, share.first, share.rows).add(model.weight("unused").sum()).backward();
      clip(model);
      optimizer.step();
    }
  };
  const auto partly_frozen = [](const Model& model) {
    model.weight("second").requires_grad_(false);
    return SGD({model.weight("first").requires_grad_(false), model.weight("rare"), model.weight("unused")},
               0.1);
  };
  Model alone;
  Model model;
  SGD plain = partly_frozen(alone);
  DistributedOptimizer optimizer(runtime, partly_frozen(model));
  loop(alone, plain, {});
  loop(model, optimizer, own);
  EXPECT_THAT(model.flat(), is_near(alone.flat()));
}

/// Does nothing in forward, and calls `hook` in backward.
at::Tensor with_hook(const at::Tensor& tensor, const std::function<void()>& hook) {
  tensor.register_hook([hook](const at::Tensor& /*gradient*/) { hook(); });
  return tensor;
}

TEST_F(Training, ABackwardThatThrowsIsForgotten) {
  expect_as_one_process([](Model& model, Optimizer& optimizer, Share share) {
    for (int step = 0; step < 4; ++step) {
      const at::Tensor failing =
          with_hook(model.weight("first") * 1, [] { throw std::range_error("bad batch"); });
      const at::Tensor loss = failing.sum() + model.loss(9, share.first, share.rows);
      EXPECT_THROW(loss.backward(), std::range_error);
      optimizer.zero_grad();
      model.loss(step, share.first, share.rows).backward();
      clip(model);
      optimizer.step();
    }
  });
}

/// Recomputes `input.mm(weight)` in backward, in a graph of its own.
struct Checkpoint : torch::autograd::Function<Checkpoint> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor* weight) {
    context->saved_data = {{"input", input.detach()}, {"weight", *weight}};
    return input.mm(*weight);
  }

  static std::vector<at::Tensor> backward(AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    const at::AutoGradMode enabled(true);
    const at::Tensor input = context->saved_data["input"].toTensor().requires_grad_();
    input.mm(context->saved_data["weight"].toTensor()).backward(gradients[0]);
    return {input.grad(), {}};
  }
};

TEST_F(Training, APassEndsWithTheOutermostBackward) {
  expect_as_one_process([](Model& model, Optimizer& optimizer, Share share) {
    const at::Tensor weight = model.weight("second");
    for (int step = 0; step < 5; ++step) {
      optimizer.zero_grad();
      torch::manual_seed(step);
      const at::Tensor inputs = randn({12, 4}, at::kDouble).narrow(0, share.first, share.rows);
      at::Tensor hidden = Checkpoint::apply(inputs.mm(model.weight("first")), &weight);
      // From here on the weight's gradient arrives twice, the second time after its bucket has left.
      if (step >= 2) hidden = Checkpoint::apply(hidden, &weight);
      hidden.sub(9).square().mean().backward();
      clip(model);
      optimizer.step();
    }
  });
}

TEST_F(Training, AGradientIsAveragedWhileBackwardStillRuns) {
  const Model model;
  DistributedOptimizer optimizer(runtime, SGD({model.weight("first"), model.weight("second")}, 0.1));
  for (const bool is_planned : {false, true}) {
    const auto await_average = [&] {
      const auto is_averaged = [&] {
        return values(model.weight("second").grad()) == std::vector<double>(16, 1);
      };
      for (int tries = 0; tries < 4000 && !is_averaged(); ++tries)
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      EXPECT_TRUE(is_averaged());
    };
    optimizer.zero_grad();
    const at::Tensor early = model.weight("first") * 1;
    if (is_planned) with_hook(early, await_average);
    (early.sum() + model.weight("second").mul(rank).sum()).backward();
    optimizer.step();
  }
}

TEST_F(Training, NoSyncKeepsGradientsLocalAndARankMayHaveNoBatch) {
  const at::Tensor weight = zeros({1}).requires_grad_();
  SGD plain({weight}, 1);
  DistributedOptimizer optimizer(runtime, plain);
  for (int pass = 0; pass < rank; ++pass) {
    const auto local = optimizer.no_sync();
    (weight * 2).backward();
    EXPECT_THAT(values(weight.grad()), ElementsAre(2 * (pass + 1)));
  }
  optimizer.synchronize();
  EXPECT_THAT(values(weight.grad()), ElementsAre(2));
  optimizer.step();
  optimizer.zero_grad();
  if (rank != 1) (weight * 6).backward();
  optimizer.step();
  EXPECT_THAT(values(weight), ElementsAre(-6));
}

TEST_F(Training, ClippingThatARankCannotFollowIsAnError) {
  const Model model;
  DistributedOptimizer optimizer(runtime, sgd(model));
  if (rank != 1) {
    model.loss(0, own.first, own.rows).backward();
    clip(model);
  }
  EXPECT_THAT(message_of<MismatchError>([&] { optimizer.step(); }), HasSubstr("changed the gradients"));
}

TEST_F(Training, ALineSearchBranchesAlike) {
  const auto loop = [](const Model& model, Optimizer& optimizer, Share share) {
    return optimizer.step([&] {
      optimizer.zero_grad();
      at::Tensor loss = model.loss(0, share.first, share.rows);
      loss.backward();
      return loss;
    });
  };
  const auto options = torch::optim::LBFGSOptions().max_iter(4).line_search_fn("strong_wolfe");
  const Model alone;
  const Model model;
  torch::optim::LBFGS plain(alone.parameters(), options);
  DistributedOptimizer optimizer(runtime, torch::optim::LBFGS(model.parameters(), options));
  EXPECT_THAT(values(loop(model, optimizer, own)), is_near(values(loop(alone, plain, {}))));
  EXPECT_THAT(model.flat(), is_near(alone.flat()));
}

TEST_F(Training, SparseGradientsStaySparse) {
  for (const bool as_dense : {false, true}) {
    const at::Tensor table = zeros({4, 1}).requires_grad_();
    const DistributedOptimizer optimizer(runtime, SGD({table}, 1), {.sparse_as_dense = as_dense});
    torch::embedding(table, torch::tensor({rank, 0}, device()), -1, false, /*sparse=*/true)
        .sum()
        .mul(3)
        .backward();
    EXPECT_TRUE(table.grad().is_sparse());
    EXPECT_THAT(values(table.grad()), ElementsAre(4, 1, 1, 0));
  }
}

/// The dense form of the reduced gradient of a table of two rows, whose first row has `value` on every rank.
std::vector<double> sparse_as_dense_gradient(Runtime& runtime, at::ScalarType dtype, double value,
                                             DistributedOptions options) {
  options.sparse_as_dense = true;
  const at::Tensor table = zeros({2, 1}, dtype).requires_grad_();
  const DistributedOptimizer optimizer(runtime, SGD({table}, 1), options);
  torch::embedding(table, torch::tensor({0}, device()), -1, false, /*sparse=*/true)
      .backward(full({1, 1}, value, dtype));
  EXPECT_TRUE(table.grad().is_sparse());
  return values(table.grad());
}

TEST_F(Training, SparseAsDenseAppliesCompressionAndThePredivideFactor) {
  EXPECT_THAT(sparse_as_dense_gradient(runtime, at::kFloat, 1.001, {.compression = Compression::kBFloat16}),
              ElementsAre(1, 0));
  // A quarter of the smallest float16 is zero. A GPU divides before the sum in any case.
  EXPECT_THAT(sparse_as_dense_gradient(runtime, at::kHalf, 0x1p-24, {}),
              ElementsAre(device().is_cpu() ? 0x1p-24 : 0, 0));
  EXPECT_THAT(sparse_as_dense_gradient(runtime, at::kHalf, 0x1p-24, {.gradient_predivide_factor = 4}),
              ElementsAre(0, 0));
}

TEST_F(Training, CompressionRoundsToSixteenBits) {
  const at::Tensor weight = zeros({1}).requires_grad_();
  const DistributedOptimizer optimizer(runtime, SGD({weight}, 1), {.compression = Compression::kBFloat16});
  (weight * (rank + 1.001)).backward();
  EXPECT_THAT(values(weight.grad()), ElementsAre(2));
}

TEST_F(Training, ASharedParameterIsReducedOnceAndNotAfterItsOptimizersAreGone) {
  const at::Tensor weight = zeros({1}).requires_grad_();
  const auto gradient = [&] {
    weight.mutable_grad().reset();
    (weight * (rank + 1)).backward();
    return weight.grad().item<double>();
  };
  {
    const DistributedOptimizer older(runtime, SGD({weight}, 1));
    {
      const DistributedOptimizer newer(runtime, SGD({weight}, 1), {.op = Op::kSum});
      EXPECT_EQ(gradient(), 6);
    }
    EXPECT_EQ(gradient(), 2);
  }
  EXPECT_EQ(gradient(), rank + 1);
}

TEST_F(Training, OneTensorThatIsAssignedAsTwoGradientsIsReducedOnce) {
  for (const Op op : {Op::kAverage, Op::kSum}) {
    const at::Tensor first = zeros({50'000}).requires_grad_();
    const at::Tensor second = zeros({50'000}).requires_grad_();
    DistributedOptimizer optimizer(runtime, SGD({first, second}, 1), {.op = op});
    first.mutable_grad() = second.mutable_grad() = zeros({50'000}).add_(rank + 1);
    optimizer.step();
    EXPECT_THAT(values(first), Each(op == Op::kSum ? -6 : -2));
    EXPECT_THAT(values(second), Each(op == Op::kSum ? -6 : -2));
  }
}

TEST_F(Training, AModelMayChangeItsDtypeAfterWrapping) {
  Model model;
  DistributedOptimizer optimizer(runtime, sgd(model));
  model.to(at::kFloat);
  optimizer.zero_grad();
  model.weight("first").mul(rank).sum().backward();
  EXPECT_THAT(values(model.weight("first").grad()), Each(1));
}

TEST_F(Training, AllParametersMayBeReplacedInTheirGroup) {
  at::Tensor weight = zeros({2}).requires_grad_();
  DistributedOptimizer optimizer(runtime, SGD({weight}, 1));
  for (const int64_t size : {3, 3}) {
    weight = optimizer.param_groups()[0].params()[0] = zeros({size}).requires_grad_();
    optimizer.zero_grad();
    weight.mul(rank).sum().backward();
    EXPECT_THAT(values(weight.grad()), Each(1));
    optimizer.step();
  }
}

TEST_F(Training, MasterCopiesLeaveTheModelsGradientsReduced) {
  for (const Op op : {Op::kAverage, Op::kSum}) {
    const at::Tensor weight = zeros({2}).requires_grad_();
    DistributedOptimizer optimizer(runtime, SGD({weight}, 1), {.op = op});
    const at::Tensor master = optimizer.param_groups()[0].params()[0] = weight.detach().to(at::kDouble);
    const double reduced = op == Op::kSum ? 3 : 1;
    for (int step = 1; step <= 3; ++step) {
      optimizer.zero_grad();
      weight.mutable_grad().reset();
      weight.mul(rank).sum().backward();
      EXPECT_THAT(values(weight.grad()), Each(reduced));
      master.mutable_grad() = weight.grad().to(at::kDouble);
      optimizer.step();
      EXPECT_THAT(values(master), Each(-step * reduced));
    }
  }
}

TEST_F(Training, ReplacementsThatLookLikeMasterCopiesAreSummed) {
  for (const bool is_carried_over : {false, true}) {
    const at::Tensor old = zeros({2}).requires_grad_();
    DistributedOptimizer optimizer(runtime, SGD({old}, 1), {.op = Op::kSum});
    if (is_carried_over) old.mul(rank).sum().backward();
    const at::Tensor weight = optimizer.param_groups()[0].params()[0] = zeros({2}).requires_grad_();
    weight.mutable_grad() = old.grad();
    for (int step = 1; step <= 3; ++step) {
      if (step > 1 || !is_carried_over) weight.mul(rank).sum().backward();
      optimizer.step();
      optimizer.zero_grad();
      EXPECT_THAT(values(weight), Each(-3 * step));
    }
  }
}

TEST_F(Training, TheLastOfManyAddedGroupsIsReducedInBackward) {
  at::Tensor weight = zeros({1}).requires_grad_();
  DistributedOptimizer optimizer(runtime, SGD({weight}, 1));
  for (int group = 0; group < 100; ++group) {
    weight = zeros({1}).requires_grad_();
    optimizer.add_param_group({{weight}});
  }
  (weight * rank).backward();
  EXPECT_THAT(values(weight.grad()), ElementsAre(1));
}

TEST_F(Training, GradientsThatOverlapInPartAreEachSummedOnce) {
  std::vector<at::Tensor> weights;
  for (const int64_t size : {1, 999, 3, 997}) weights.push_back(zeros({size}).requires_grad_());
  const DistributedOptimizer optimizer(runtime, SGD(weights, 1), {.op = Op::kSum});
  const at::Tensor both = torch::cat({weights[0], weights[1]}) + torch::cat({weights[2], weights[3]});
  (both * full({1000}, rank + 1.0)).sum().backward();
  for (const at::Tensor& weight : weights) EXPECT_THAT(values(weight.grad()), Each(6));
}

TEST_F(Training, RanksOutsideTheProcessSetTrainAlone) {
  const at::Tensor weight = zeros({1}).requires_grad_();
  DistributedOptimizer optimizer(runtime, SGD({weight}, 1), {.process_set = runtime.add_process_set({0, 1})});
  (weight * rank).backward();
  optimizer.step();
  EXPECT_THAT(values(weight), ElementsAre(rank == 2 ? -2 : -0.5));
}

TEST_F(Training, BadWrappingIsRefused) {
  const Model model;
  const auto wrap = [&](const DistributedOptions& options) {
    return [&, options] { DistributedOptimizer(runtime, sgd(model), options).zero_grad(); };
  };
  EXPECT_THAT(message_of<InvalidArgumentError>(wrap({.backward_passes_per_step = 0})),
              HasSubstr("1 or more"));
  EXPECT_THAT(message_of<InvalidArgumentError>(wrap({.gradient_predivide_factor = 0})), HasSubstr("above 0"));
  EXPECT_THAT(message_of<UnsupportedError>(wrap({.op = Op::kAdasum})), HasSubstr("Adasum"));
  EXPECT_THAT(message_of<InvalidArgumentError>(wrap({.op = Op::kBitOr})), HasSubstr("for integers"));
  if (rank == 1) model.weight("rare").set_data(zeros({5}, at::kDouble));
  EXPECT_THAT(message_of<MismatchError>(wrap({.named_parameters = model.named_parameters()})),
              HasSubstr("'rare' float64 [5]"));
  EXPECT_THAT(message_of<MismatchError>([&] { broadcast_parameters(runtime, model, 0); }),
              HasSubstr("'rare'"));
}

}  // namespace
}  // namespace hvd::test
