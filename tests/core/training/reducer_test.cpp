#include <gtest/gtest.h>

#include <set>

#include "core/training/optimizer_registry.h"
#include "tests/support/errors.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

using namespace core;

constexpr size_t kParameters = 3;
constexpr float kNoGradient = -1;

/// Each gradient is one float.
struct FakeGradients final : Gradients {
  using Gradient = std::shared_ptr<Floats>;

  struct FakeLoan final : Loan {
    std::vector<Tensor> tensors() override {
      std::vector<Tensor> views;
      views.reserve(lent.size());
      for (const Gradient& gradient : lent) views.push_back(view_of(*gradient));
      return views;
    }
    void settle() override {}

    std::vector<Gradient> lent;
  };

  void add(size_t parameter, float value) {
    if (!current[parameter]) current[parameter] = std::make_shared<Floats>(1);
    current[parameter]->front() += value;
  }

  std::vector<int> forms(Indices parameters) override {
    std::vector<int> found;
    for (const size_t parameter : parameters) found.push_back(current[parameter] ? kDense : kNone);
    return found;
  }
  std::unique_ptr<Loan> lend(Indices parameters, bool /*in_pass*/) override {
    auto loan = std::make_unique<FakeLoan>();
    for (const size_t parameter : parameters) {
      if (!current[parameter]) add(parameter, 0);
      loan->lent.push_back(current[parameter]);
    }
    return loan;
  }
  void reduce_sparse(size_t /*parameter*/, int /*sparse_dims*/, const std::string& name) override {
    ADD_FAILURE() << name;
  }
  void make_sparse(size_t parameter, int /*sparse_dims*/) override { ADD_FAILURE() << parameter; }
  void hook(Indices parameters) override { hooked.assign(parameters.begin(), parameters.end()); }
  bool is_final(size_t /*parameter*/) override { return true; }
  std::vector<size_t> replaced() override { return {}; }
  void guard(Indices parameters) override { guarded.insert(parameters.begin(), parameters.end()); }
  void set_aside(size_t parameter) override { aside[parameter] = std::exchange(current[parameter], nullptr); }
  void put_back(size_t parameter) override {
    const Gradient other = std::exchange(current[parameter], std::exchange(aside[parameter], nullptr));
    if (other) add(parameter, other->front());
  }
  void scale(size_t parameter, double factor) override {
    if (current[parameter]) current[parameter]->front() *= static_cast<float>(factor);
  }
  uint64_t checksum() override { return std::hash<std::string>()(bracketed(values())); }
  void remember() override { remembered = current; }
  bool is_remembered(size_t parameter) override { return remembered[parameter] == current[parameter]; }

  Floats values() const {
    Floats found;
    for (const Gradient& gradient : current) found.push_back(gradient ? gradient->front() : kNoGradient);
    return found;
  }

  std::array<Gradient, kParameters> current;
  std::array<Gradient, kParameters> aside;
  std::array<Gradient, kParameters> remembered;
  std::set<size_t> guarded;
  std::vector<size_t> hooked;
};

using Keys = std::array<uintptr_t, kParameters>;

FakeGradients* connect_fake(RegisteredOptimizer& optimizer, const Keys& keys) {
  std::vector<ParameterInfo> parameters;
  for (const uintptr_t key : keys) parameters.push_back({.key = key, .bytes = sizeof(float)});
  auto gradients = std::make_unique<FakeGradients>();
  FakeGradients* const fake = gradients.get();
  optimizer.connect(parameters, std::move(gradients));
  return fake;
}

/// Plays autograd and the optimizer.
struct Trainer {
  Trainer(Runtime& rank_runtime, const ReducerOptions& options)
      : runtime(rank_runtime),
        optimizer(std::make_shared<RegisteredOptimizer>(registry, kGlobalSet, OptimizerInfo{options})) {
    connect({1, 2, 3});
  }
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer() { registry->close(); }  // NOLINT(bugprone-exception-escape)

  void connect(const Keys& keys) { gradients = connect_fake(*optimizer, keys); }

  void accumulate(size_t parameter, int value) const {
    if (gradients->guarded.contains(parameter) && optimizer->needs_preparation(parameter))
      optimizer->before_accumulation(parameter);
    gradients->add(parameter, static_cast<float>(value));
    optimizer->on_ready(parameter);
  }
  void backward(int value) const {
    for (size_t parameter = kParameters; parameter-- > 0;) accumulate(parameter, value);
    registry->end_pass();
  }
  void step() const { optimizer->synchronize(TrainingPhase::kStep); }
  void zero_grad() const {
    gradients->current = {};
    optimizer->on_zero_grad();
  }
  /// A first step, after which buckets leave during the pass.
  void warm_up() const {
    backward(1);
    step();
    zero_grad();
  }
  Floats values() const { return gradients->values(); }

  Runtime& runtime;
  std::shared_ptr<OptimizerRegistry> registry = std::make_shared<OptimizerRegistry>(runtime, Blocking());
  std::shared_ptr<RegisteredOptimizer> optimizer;
  FakeGradients* gradients = nullptr;
};

/// Two ranks, with a bucket for each parameter.
void on_trainers(const std::function<void(Trainer&, int)>& body, const ReducerOptions& options = {}) {
  const auto train = [&](Runtime& runtime, int rank) {
    Trainer trainer(runtime, options);
    body(trainer, rank);
  };
  on_ranks(2, train, {.fusion_threshold = sizeof(float)});
}

TEST(Reducer, ABucketIsReducedWhileThePassRunsFromTheSecondPassOn) {
  on_trainers([](Trainer& trainer, int rank) {
    for (int pass = 0; pass < 3; ++pass) {
      trainer.accumulate(2, 10 * rank);
      trainer.runtime.barrier();  // Runs after whatever both ranks have submitted.
      EXPECT_EQ(trainer.values()[2], pass == 0 ? 10 * rank : 5) << pass;
      trainer.accumulate(1, 20 * rank);
      trainer.accumulate(0, 30 * rank);
      trainer.registry->end_pass();
      EXPECT_EQ(trainer.values(), Floats({15, 10, 5}));
      trainer.step();
      trainer.zero_grad();
    }
  });
}

TEST(Reducer, ASecondArrivalIsSetAsideAndSentToo) {
  on_trainers([](Trainer& trainer, int rank) {
    trainer.warm_up();
    trainer.accumulate(2, 10 * rank);
    if (rank == 0) trainer.accumulate(2, 200);
    EXPECT_EQ(trainer.gradients->aside[2] != nullptr, rank == 0);
    trainer.registry->end_pass();
    EXPECT_EQ(trainer.values(), Floats({kNoGradient, kNoGradient, 105}));
  });
}

TEST(Reducer, AGradientThatOnlyOneRankHasIsAveragedWithZeros) {
  on_trainers([](Trainer& trainer, int rank) {
    for (int pass = 0; pass < 2; ++pass) {
      trainer.accumulate(1 + rank, 8 + 8 * rank);
      trainer.registry->end_pass();
      EXPECT_EQ(trainer.values(), Floats({kNoGradient, 4, 8}));
      trainer.zero_grad();
    }
  });
}

TEST(Reducer, APassThatAllAbandonLeavesNoTrace) {
  for (const int senders : {0, 1, 2}) {
    on_trainers([&](Trainer& trainer, int rank) {
      trainer.warm_up();
      trainer.accumulate(rank < senders ? 2 : 0, 1000);
      trainer.registry->abandon_pass();
      for (int pass = 0; pass < 2; ++pass) {
        trainer.zero_grad();
        trainer.backward(10 * rank);
        EXPECT_EQ(trainer.values(), Floats(3, 5)) << senders;
      }
    });
  }
}

TEST(Reducer, APassThatOneRankAbandonsHalfwayIsAnErrorOnAll) {
  on_trainers([](Trainer& trainer, int rank) {
    trainer.warm_up();
    if (rank == 0) {
      trainer.accumulate(2, 1000);
      trainer.registry->abandon_pass();
      trainer.zero_grad();
    }
    EXPECT_TRUE(fails(ErrorCode::kMismatch, "backward() raised on rank 0", [&] { trainer.backward(1); }));
    trainer.zero_grad();
    trainer.backward(10 * rank);
    EXPECT_EQ(trainer.values(), Floats(3, 5));
  });
}

TEST(Reducer, OnlyEveryNthPassReduces) {
  const auto train = [](Trainer& trainer, int rank) {
    for (int step = 0; step < 2; ++step) {
      trainer.backward(10 * rank);
      EXPECT_EQ(trainer.values(), Floats(3, static_cast<float>(10 * rank)));
      trainer.backward(2);
      EXPECT_EQ(trainer.values(), Floats(3, 7));
      trainer.step();
      trainer.zero_grad();
    }
  };
  on_trainers(train, {.passes_per_step = 2});
}

TEST(Reducer, StepReducesWhatPassesWithoutSyncLeft) {
  on_trainers([](Trainer& trainer, int rank) {
    trainer.warm_up();
    trainer.optimizer->set_syncing(false);
    trainer.backward(10 * rank);
    EXPECT_EQ(trainer.values(), Floats(3, static_cast<float>(10 * rank)));
    trainer.step();
    EXPECT_EQ(trainer.values(), Floats(3, 5));
  });
}

TEST(Reducer, ASumIsNotCountedTwiceWhenAPassAddsToIt) {
  const auto train = [](Trainer& trainer, int rank) {
    trainer.backward(1 + rank);
    for (int pass = 0; pass <= rank; ++pass) trainer.backward(10);
    trainer.step();
    EXPECT_EQ(trainer.values(), Floats(3, 33));
  };
  on_trainers(train, {.op = ReduceOp::kSum});
}

TEST(Reducer, ARankWithFewerPassesTakesPartFromStep) {
  on_trainers([](Trainer& trainer, int rank) {
    for (int pass = 0; pass < 3 * rank; ++pass) trainer.backward(4);
    trainer.step();
    EXPECT_EQ(trainer.values(), Floats(3, 6));
  });
}

TEST(Reducer, AnEditThatARankInStepMissedIsAnError) {
  on_trainers([](Trainer& trainer, int rank) {
    if (rank == 1) {
      trainer.backward(4);
      trainer.gradients->scale(0, 0.5);
    }
    EXPECT_TRUE(fails(ErrorCode::kMismatch, "rank 1 changed the gradients", [&] { trainer.step(); }));
  });
}

TEST(Reducer, ARankInJoinServesEveryPassWithZeros) {
  on_trainers([](Trainer& trainer, int rank) {
    for (int step = 0; step < 2 * rank; ++step) {
      trainer.backward(4);
      trainer.backward(2);
      trainer.step();
      EXPECT_EQ(trainer.values(), Floats(3, 3));
      trainer.zero_grad();
    }
    trainer.runtime.join();
  });
}

TEST(Reducer, RanksAgreeOnTheBucketsAfterOneMissedRoundsInJoin) {
  on_trainers([](Trainer& trainer, int rank) {
    if (rank == 1) trainer.warm_up();
    trainer.runtime.join();
    for (int pass = 0; pass < 2; ++pass) {
      trainer.backward(10 * rank);
      EXPECT_EQ(trainer.values(), Floats(3, 5));
      trainer.zero_grad();
    }
  });
}

TEST(Reducer, ASharedParameterBelongsToTheOptimizerThatWasConnectedLast) {
  using Hooked = std::vector<size_t>;
  on_trainers([](Trainer& trainer, int /*rank*/) {
    const auto newer = std::make_shared<RegisteredOptimizer>(trainer.registry, kGlobalSet, OptimizerInfo());
    const FakeGradients* newers = connect_fake(*newer, {3, 4, 1});
    EXPECT_EQ(trainer.gradients->hooked, Hooked({1}));
    EXPECT_EQ(newers->hooked, Hooked({0, 1, 2}));
    trainer.connect({1, 2, 5});
    EXPECT_EQ(trainer.gradients->hooked, Hooked({0, 1, 2}));
    EXPECT_EQ(newers->hooked, Hooked({0, 1}));
    trainer.optimizer->close();
    EXPECT_EQ(newers->hooked, Hooked({0, 1, 2}));
  });
}

TEST(Reducer, HooksMayRunOnSeveralThreadsAtOnce) {
  on_trainers([](Trainer& trainer, int rank) {
    for (int pass = 0; pass < 20; ++pass) {
      on_threads(kParameters, [&](int parameter) { trainer.accumulate(parameter, 10 * rank); });
      trainer.registry->end_pass();
      EXPECT_EQ(trainer.values(), Floats(3, 5));
      trainer.zero_grad();
    }
  });
}

TEST(Reducer, TheOrderOfReportsFromSeveralThreadsIsNotFollowed) {
  for (const bool has_two_threads : {false, true}) {
    on_trainers([&](Trainer& trainer, int rank) {
      trainer.accumulate(0, 1);
      trainer.accumulate(1, 1);
      const auto report_last = [&](int /*index*/) { trainer.accumulate(2, 1); };
      has_two_threads ? on_threads(1, report_last) : report_last(0);
      trainer.registry->end_pass();
      trainer.zero_grad();

      // The bucket that is planned last waits for the end of the pass.
      for (size_t parameter = 0; parameter < kParameters; ++parameter)
        trainer.accumulate(parameter, 10 * rank);
      trainer.runtime.barrier();
      Floats expected(3, 5);
      expected[has_two_threads ? 0 : 2] = static_cast<float>(10 * rank);
      EXPECT_EQ(trainer.values(), expected);
      trainer.registry->end_pass();
    });
  }
}

TEST(TrainingLock, AThreadWaitsForItOnlyThroughTheAdapter) {
  std::atomic<bool> is_blocking = false;
  const Blocking blocking{.run = [&](const Blocking::Wait& wait) {
    is_blocking = true;
    wait();
  }};
  TrainingLock lock(blocking);
  auto guard = lock.lock();
  std::atomic<bool> has_entered = false;
  std::jthread other([&] { has_entered = lock.lock() != nullptr; });
  EXPECT_TRUE(eventually([&] { return is_blocking.load(); }));
  EXPECT_FALSE(has_entered);
  guard.reset();
  other.join();
  EXPECT_TRUE(has_entered);
}

TEST(TrainingLock, NoThreadWaitsForItselfOrForAHolderThatWaitsForOtherRanks) {
  const Blocking blocking;
  TrainingLock lock(blocking);
  const auto enter = [&] { lock.lock().reset(); };
  const auto guard = lock.lock();
  EXPECT_TRUE(fails(ErrorCode::kUnsupported, "signal handler", enter));
  const std::jthread other([&] { EXPECT_TRUE(fails(ErrorCode::kUnsupported, "two threads", enter)); });
  lock.begin_collective();
}

TEST(TrainingLock, DeferredActionsRunInOrderWhenTheHolderLetsGo) {
  const Blocking blocking;
  TrainingLock lock(blocking);
  std::vector<int> order;
  auto guard = lock.lock();
  lock.run_or_defer([&] { order.push_back(1); });
  on_threads(1, [&](int /*index*/) { lock.run_or_defer([&] { order.push_back(2); }); });
  order.push_back(0);
  guard.reset();
  EXPECT_EQ(order, std::vector({0, 1, 2}));
}

}  // namespace
}  // namespace hvd::test
