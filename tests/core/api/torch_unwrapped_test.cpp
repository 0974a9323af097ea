#include <hvdcpp/torch.h>
#include <torch/optim/sgd.h>

#include <mutex>

#include "tensors.h"

namespace hvd::test {
namespace {

/// One weight that has been broadcast, and a runtime whose warnings are kept.
class UnwrappedOptimizer : public testing::Test {
 protected:
  UnwrappedOptimizer() { broadcast_parameters(runtime, std::vector{weight}); }

  void backward() const { weight.sub(runtime.rank()).square().sum().backward(); }

  /// Ends the job, after which no warning can come.
  std::vector<std::string> all_warnings() {
    runtime.barrier();
    runtime.shutdown();
    const std::scoped_lock lock(mutex);
    return warnings;
  }

  std::mutex mutex;
  std::vector<std::string> warnings;
  // The low limit shortens the waits for a checksum that never comes.
  Runtime runtime{
      {.stall_warning = std::chrono::seconds(2), .log = [this](LogLevel level, std::string_view text) {
         const std::scoped_lock lock(mutex);
         if (level == LogLevel::kWarning && !text.starts_with("stalled")) warnings.emplace_back(text);
       }}};
  at::Tensor weight = ones({3}).mul(5).requires_grad_();
  torch::optim::SGD plain{std::vector{weight}, 0.1};
};

TEST_F(UnwrappedOptimizer, EveryRankIsWarnedOnce) {
  for (int step = 0; step < 8; ++step) {
    plain.zero_grad();
    backward();
    plain.step();
  }
  EXPECT_THAT(all_warnings(), ElementsAre(HasSubstr("'0' is not a DistributedOptimizer")));
}

TEST_F(UnwrappedOptimizer, GradientsMayBeAveragedByHandEvenIfARankSkipsAPass) {
  for (int step = 0; step < 8; ++step) {
    weight.mutable_grad() = at::zeros_like(weight);
    if (step != 1 || runtime.rank() != 1) backward();
    allreduce_(runtime, weight.grad());
    plain.step();
  }
  EXPECT_THAT(all_warnings(), testing::IsEmpty());
}

TEST_F(UnwrappedOptimizer, ProcessSetsMayTrainDifferentModels) {
  const ProcessSet pair = runtime.add_process_set({0, 1});
  DistributedOptimizer optimizer(runtime, std::move(plain), {.process_set = pair});
  for (int step = 0; step < 8; ++step) {
    optimizer.zero_grad();
    backward();
    optimizer.step();
  }
  EXPECT_THAT(all_warnings(), testing::IsEmpty());
}

}  // namespace
}  // namespace hvd::test
