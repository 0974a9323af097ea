#include <dlfcn.h>
#include <hvdcpp/torch.h>
#include <torch/nn/module.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include <chrono>
#include <thread>

#include "tensors.h"

namespace hvd::test {
namespace {

using torch::autograd::AutogradContext;
using torch::optim::Adam;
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

auto is_near(const std::vector<double>& expected) {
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

void clip(const Model& model) { EXPECT_GT(torch::nn::utils::clip_grad_norm_(model.parameters(), 0.5), 0.5); }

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

TEST_F(Training, TheGroupOfEachParameterIsCompared) {
  const Model model;
  SGD plain(rank == 1 ? std::vector{model.weight("first")}
                      : std::vector{model.weight("first"), model.weight("second")},
            1);
  if (rank == 1) plain.add_param_group({{model.weight("second")}});
  const auto wrap = [&] {
    DistributedOptimizer(runtime, plain, {.named_parameters = model.named_parameters()}).zero_grad();
  };
  EXPECT_THAT(message_of<MismatchError>(wrap),
              HasSubstr(c10::str("'second' float64 [4, 4] on ", device().type(), ", in group 1")));
}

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

std::string warnings_of(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  action();
  return testing::internal::GetCapturedStderr();
}

TEST_F(Training, ClippingLocalGradientsIsWarnedOf) {
  for (const bool synchronizes : {false, true}) {
    const Model model;
    DistributedOptimizer optimizer(runtime, sgd(model), {.backward_passes_per_step = 2});
    model.loss(0, own.first, own.rows).backward();
    if (synchronizes) optimizer.synchronize();
    clip(model);
    // LibTorch clips through data(), which only a look at the values reveals, and a GPU's are not read.
    if (device().is_cuda()) model.weight("first").mutable_grad().mul_(0.5);
    EXPECT_EQ(warnings_of([&] { optimizer.step(); }).find("still local") == std::string::npos, synchronizes);
  }
}

TEST_F(Training, AnExtraPassThatOneRankDropsIsWarnedOf) {
  Model model;
  DistributedOptimizer optimizer(runtime, sgd(model));
  const auto train = [&] {
    if (rank == 0) model.loss(9, 0, 4).backward();
    model.zero_grad();
    model.loss(0, own.first, own.rows).backward();
    optimizer.step();
  };
  EXPECT_THAT(warnings_of(train), HasSubstr("different backward passes"));
}

TEST_F(Training, LearningRatesThatPartAreWarnedOfAndStopTheNextStep) {
  const Model model;
  DistributedOptimizer optimizer(runtime, sgd(model));
  for (int step = 0; step < 9; ++step) optimizer.step();
  optimizer.param_groups()[0].options().set_lr(0.1 * (rank + 1));
  model.loss(0, own.first, own.rows).backward();
  EXPECT_THAT(warnings_of([&] { optimizer.step(); }), HasSubstr("learning rates"));
  EXPECT_THAT(message_of<MismatchError>([&] { optimizer.step(); }), HasSubstr("before step 11"));
}

TEST_F(Training, WeightsThatDriftWithNoStepAreWarnedOf) {
  const at::Tensor weight = zeros({1}).requires_grad_();
  const DistributedOptimizer optimizer(runtime, SGD({weight}, 1));
  const auto train = [&] {
    for (int pass = 0; pass < 3; ++pass) {
      weight.sum().backward();
      weight.detach().add_(rank);
    }
  };
  EXPECT_THAT(warnings_of(train), HasSubstr("with no step()"));
}

TEST_F(Training, WeightsMayDifferWhileAClosureRuns) {
  const at::Tensor weight = zeros({1}).requires_grad_();
  struct PutsBack : SGD {
    using SGD::SGD;
    at::Tensor step(LossClosure closure) override {
      closure();
      param_groups()[0].params()[0].detach().zero_();
      return SGD::step();
    }
  };
  DistributedOptimizer optimizer(runtime, PutsBack({weight}, torch::optim::SGDOptions(1)));
  optimizer.step([&] {
    weight.detach().add_(rank);
    weight.mul(rank).backward();
    return at::Tensor();
  });
  EXPECT_THAT(values(weight), ElementsAre(-1));
}

TEST(EndOfJob, WeightsAreCompared) {
  Runtime runtime;
  const bool is_apart = runtime.rank() == 2;
  const at::Tensor weight = zeros({1}).requires_grad_();
  DistributedOptimizer optimizer(runtime, SGD({weight}, 1));
  optimizer.step();
  weight.variable_data().fill_(is_apart ? 1 : 0);  // This leaves its version as it is.
  // This rank leaves after another, so it is the one that learns of the difference.
  if (is_apart) message_of<Error>([&] { runtime.barrier(); });
  const std::string said = warnings_of([&] { runtime.shutdown(); });
  EXPECT_TRUE(!is_apart || said.find("weights differ at the end of the job") != std::string::npos) << said;
}

TEST_F(Training, RanksOutsideTheProcessSetTrainAlone) {
  const at::Tensor weight = zeros({1}).requires_grad_();
  DistributedOptimizer optimizer(runtime, SGD({weight}, 1), {.process_set = runtime.add_process_set({0, 1})});
  (weight * rank).backward();
  optimizer.step();
  EXPECT_THAT(values(weight), ElementsAre(rank == 2 ? -2 : -0.5));
}

TEST_F(Training, ManyWeightsAreComparedWithOneWaitForTheGpu) {
  torch::OrderedDict<std::string, at::Tensor> weights;
  for (int i = 0; i < 200; ++i) weights.insert(c10::str("w", i), ones({3}).requires_grad_());
  DistributedOptimizer optimizer(runtime, SGD(weights.values(), 1), {.named_parameters = weights});
  if (rank == 2) weights["w150"].detach()[2].add_(1);
  // Only the emulated GPU has a trace.
  const auto take_trace = reinterpret_cast<const char* (*)(int)>(dlsym(RTLD_DEFAULT, "take_trace_lines"));
  const int gpu = weights["w0"].get_device();
  if (take_trace != nullptr) take_trace(gpu);
  EXPECT_THAT(message_of<MismatchError>([&] { optimizer.step(); }), HasSubstr("in parameter 'w150'."));
  if (take_trace == nullptr) return;
  const std::string trace = take_trace(gpu);
  EXPECT_THAT(trace, HasSubstr("Synchronize"));
  EXPECT_EQ(trace.find("Synchronize"), trace.rfind("Synchronize")) << trace;
  EXPECT_LT(std::count(trace.begin(), trace.end(), '\n'), 20) << trace;
}

TEST_F(Training, WeightsThatDifferAreNamed) {
  const Model model;
  DistributedOptimizer optimizer(runtime, sgd(model), {.named_parameters = model.named_parameters()});
  for (int step = 0; step < 3; ++step) optimizer.step();
  if (rank == 2) model.weight("second").detach().add_(1);
  EXPECT_THAT(message_of<MismatchError>([&] { optimizer.step(); }), HasSubstr("'second'"));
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

TEST_F(Training, BroadcastParametersTakesBuffersAndAnyFormOfModel) {
  const auto model = std::make_shared<Model>(rank);
  broadcast_parameters(runtime, model, 2);
  EXPECT_EQ(model->flat(), Model(2).flat());
  EXPECT_EQ(values(model->buffers()[0]), values(Model(2).buffers()[0]));

  const Model listed(rank);
  const Model named(rank);
  broadcast_parameters(runtime, listed.parameters(), 1);
  broadcast_parameters(runtime, named.named_parameters(), 1);
  EXPECT_EQ(listed.flat(), Model(1).flat());
  EXPECT_EQ(named.flat(), Model(1).flat());
}

TEST_F(Training, BroadcastOptimizerStateResumesFromTheRoot) {
  const auto train = [](const Model& model, Optimizer& optimizer, int step, Share share) {
    optimizer.zero_grad();
    model.loss(step, share.first, share.rows).backward();
    optimizer.step();
  };
  // The root has state for only some parameters, rank 0 for more of them, and rank 2 for none.
  const Model alone;
  const Model model;
  Adam plain(alone.parameters(), 0.1);
  Adam resumed(model.parameters(), rank == 1 ? 0.1 : 0.7);
  train(alone, plain, 0, {4, 4});
  if (rank < 2) train(model, resumed, 0, own);

  DistributedOptimizer optimizer(runtime, std::move(resumed));
  broadcast_parameters(runtime, model, 1);
  broadcast_optimizer_state(runtime, optimizer, 1);
  EXPECT_EQ(optimizer.state().size(), 2);
  train(alone, plain, 1, {});
  train(model, optimizer, 1, own);
  EXPECT_THAT(model.flat(), is_near(alone.flat()));
}

TEST_F(Training, StateThatCannotBeSavedIsAnErrorOnAllRanks) {
  struct Forgetful : SGD {
    using SGD::SGD;
    void save(torch::serialize::OutputArchive& /*archive*/) const override {
      if (is_broken) throw std::runtime_error("no space");
    }
    bool is_broken = false;
  };
  const Model model;
  Forgetful optimizer(model.parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  model.loss(0, 0, 4).backward();
  optimizer.step();
  const auto send = [&] { broadcast_optimizer_state(runtime, optimizer, 0); };
  EXPECT_THAT(message_of<UnsupportedError>(send), HasSubstr("saves none"));
  optimizer.is_broken = true;
  EXPECT_THAT(message_of<UnsupportedError>(send), HasSubstr("no space"));
  EXPECT_EQ(optimizer.state().size(), 3);
}

}  // namespace
}  // namespace hvd::test
