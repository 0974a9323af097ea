// The broadcasts of a model and of an optimizer's state.

#include <torch/optim/adam.h>

#include "training.h"

namespace hvd::test {
namespace {

using torch::optim::Adam;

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
