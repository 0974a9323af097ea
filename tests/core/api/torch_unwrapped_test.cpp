#include <hvdcpp/torch.h>
#include <torch/optim/sgd.h>

#include <mutex>

#include "tensors.h"

namespace hvd::test {
namespace {

/// One weight that has been broadcast, and a runtime whose warnings are kept.
class UnwrappedOptimizer : public testing::Test {
 protected:
  UnwrappedOptimizer() { broadcast_parameters(runtime_, std::vector{weight_}); }

  void backward() const { weight_.sub(runtime_.rank()).square().sum().backward(); }

  /// Ends the job, after which no warning can come.
  std::vector<std::string> all_warnings() {
    runtime_.barrier();
    runtime_.shutdown();
    const std::scoped_lock lock(mutex_);
    return warnings_;
  }

  std::mutex mutex_;
  std::vector<std::string> warnings_;
  // The low limit shortens the waits for a checksum that never comes.
  Runtime runtime_{
      {.stall_warning = std::chrono::seconds(2), .log = [this](LogLevel level, std::string_view text) {
         const std::scoped_lock lock(mutex_);
         if (level == LogLevel::kWarning && !text.starts_with("stalled")) warnings_.emplace_back(text);
       }}};
  at::Tensor weight_ = at::ones({3}).mul(5).requires_grad_();
  torch::optim::SGD plain_{std::vector{weight_}, 0.1};
};

TEST_F(UnwrappedOptimizer, EveryRankIsWarnedOnce) {
  for (int step = 0; step < 8; ++step) {
    plain_.zero_grad();
    backward();
    plain_.step();
  }
  EXPECT_THAT(all_warnings(), ElementsAre(HasSubstr("'0' is not a DistributedOptimizer")));
}

TEST_F(UnwrappedOptimizer, GradientsMayBeAveragedByHandEvenIfARankSkipsAPass) {
  for (int step = 0; step < 8; ++step) {
    weight_.mutable_grad() = at::zeros_like(weight_);
    if (step != 1 || runtime_.rank() != 1) backward();
    allreduce_(runtime_, weight_.grad());
    plain_.step();
  }
  EXPECT_THAT(all_warnings(), testing::IsEmpty());
}

TEST_F(UnwrappedOptimizer, ProcessSetsMayTrainDifferentModels) {
  const ProcessSet pair = runtime_.add_process_set({0, 1});
  DistributedOptimizer optimizer(runtime_, std::move(plain_), {.process_set = pair});
  for (int step = 0; step < 8; ++step) {
    optimizer.zero_grad();
    backward();
    optimizer.step();
  }
  EXPECT_THAT(all_warnings(), testing::IsEmpty());
}

}  // namespace
}  // namespace hvd::test
