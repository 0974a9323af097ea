// The warnings and errors for a loop whose replicas would drift apart.

#include <dlfcn.h>

#include "training.h"

namespace hvd::test {
namespace {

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

}  // namespace
}  // namespace hvd::test
