#include "core/training/optimizer_registry.h"
#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

/// Each is one float. Parameters 3 and 2 make the bucket that leaves during a pass. The last bucket holds
/// parameter 1, and parameter 0, which is on the CPU.
constexpr size_t kParameterCount = 4;
const Cluster two_per_bucket{.options = {.fusion_threshold = 2 * sizeof(float)}};

struct GpuGradients final : Gradients {
  struct PlainLoan final : Loan {
    std::vector<Tensor> tensors() override { return lent; }
    void settle() override {}
    std::vector<Tensor> lent;
  };

  std::vector<int> forms(Indices parameters) override { return std::vector<int>(parameters.size(), kDense); }
  std::unique_ptr<Loan> lend(Indices parameters, bool /*in_pass*/) override {
    auto loan = std::make_unique<PlainLoan>();
    for (const size_t parameter : parameters) loan->lent.push_back(tensors[parameter]);
    return loan;
  }
  bool is_final(size_t /*parameter*/) override { return true; }
  std::vector<size_t> replaced() override { return {}; }
  void hook(Indices /*parameters*/) override {}
  void guard(Indices /*parameters*/) override {}
  void remember() override {}
  bool is_remembered(size_t /*parameter*/) override { return true; }

  // Reading the values would block the host, and nothing here accumulates.
  uint64_t checksum() override { throw std::logic_error("checksum"); }
  void reduce_sparse(size_t /*parameter*/, int /*dims*/, const std::string& name) override {
    throw std::logic_error(name);
  }
  void make_sparse(size_t /*parameter*/, int /*dims*/) override { throw std::logic_error("make_sparse"); }
  void set_aside(size_t /*parameter*/) override { throw std::logic_error("set_aside"); }
  void put_back(size_t /*parameter*/) override { throw std::logic_error("put_back"); }
  void scale(size_t /*parameter*/, double /*factor*/) override { throw std::logic_error("scale"); }

  std::vector<Tensor> tensors;
};

/// Plays autograd and the optimizer. It has taken a first step, so buckets leave during a pass.
struct GpuTrainer {
  explicit GpuTrainer(GpuRank& self, const ReducerOptions& options = {})
      : self(self),
        registry(std::make_shared<OptimizerRegistry>(*self.runtime, Blocking())),
        optimizer(std::make_shared<RegisteredOptimizer>(registry, kGlobalSet, OptimizerInfo{options})) {
    std::vector<ParameterInfo> parameters;
    parameters.reserve(kParameterCount);
    for (size_t p = 0; p < kParameterCount; ++p) parameters.push_back({.key = p, .bytes = sizeof(float)});
    optimizer->connect(parameters, std::unique_ptr<Gradients>(gradients));
    gradients->tensors = {view_of(on_host), self.upload({0.0F}), self.upload({0.0F}), self.upload({0.0F})};
    backward(0);
    step();
    values();
    self.trace();
  }
  GpuTrainer(const GpuTrainer&) = delete;
  GpuTrainer& operator=(const GpuTrainer&) = delete;
  ~GpuTrainer() { registry->close(); }  // NOLINT(bugprone-exception-escape)

  /// Gradient p averages to `base` + p over two ranks.
  void produce(size_t parameter, float base, CUstream stream) {
    CUstream callers = std::exchange(self.current, stream);
    const Floats value{base + parameter + (self.rank == 0 ? 1 : -1)};
    if (parameter == 0) on_host[0] = value[0];
    if (parameter > 0) self.write(gradients->tensors[parameter], value);
    optimizer->on_ready(parameter);
    self.current = callers;
  }

  /// Parameter 3's gradient comes from `stream`.
  void backward(float base, CUstream stream) {
    optimizer->on_zero_grad();
    for (size_t parameter = kParameterCount; parameter-- > 0;)
      produce(parameter, base, parameter == 3 ? stream : self.main);
    registry->end_pass();
  }
  void backward(float base) { backward(base, self.main); }
  void step() const { optimizer->synchronize(TrainingPhase::kStep); }

  Floats values() {
    Floats found = on_host;
    for (size_t p = 1; p < kParameterCount; ++p) found.push_back(self.read(gradients->tensors[p])[0]);
    return found;
  }

  /// What an allocator may do as soon as zero_grad() has freed a gradient that the side stream made.
  void reuse_on_side_stream() {
    self.current = self.side;
    self.write(gradients->tensors[3], Floats{100});
  }

  GpuRank& self;
  Floats on_host{0};
  GpuGradients* gradients = new GpuGradients;
  std::shared_ptr<OptimizerRegistry> registry;
  std::shared_ptr<RegisteredOptimizer> optimizer;
};

TEST(GpuReducer, WholeStepsRunWhileTheGpuIsStillBusy) {
  on_gpus(two_per_bucket, [](GpuRank& self) {
    GpuTrainer trainer(self);
    Gate gate = self.stall(self.main);
    for (const float base : {10, 20, 30}) {
      trainer.backward(base);
      trainer.step();
    }
    gate.open();
    EXPECT_THAT(trainer.values(), ElementsAre(30, 31, 32, 33));
  });
}

TEST(GpuReducer, ABucketLeavesDuringThePassAndCompressedIfAsked) {
  on_gpus(two_per_bucket, [](GpuRank& self) {
    GpuTrainer trainer(self, {.compression = Compression::kBFloat16});
    trainer.optimizer->on_zero_grad();
    for (const size_t parameter : {3, 2}) trainer.produce(parameter, 10, self.main);
    EXPECT_TRUE(eventually([&] { return std::ranges::count(self.trace(), "ncclAllReduce 18") == 1; }));
    for (const size_t parameter : {1, 0}) trainer.produce(parameter, 10, self.main);
    trainer.registry->end_pass();
    EXPECT_THAT(trainer.values(), ElementsAre(10, 11, 12, 13));
  });
}

TEST(GpuReducer, ABucketWaitsForEveryStreamThatWroteToIt) {
  on_gpus(two_per_bucket, [](GpuRank& self) {
    GpuTrainer trainer(self);
    Gate gate = self.stall(self.side);
    trainer.backward(10, self.side);
    gate.open();
    EXPECT_THAT(trainer.values(), ElementsAre(10, 11, 12, 13));
  });
}

TEST(GpuReducer, AnyStreamThatWroteAGradientMayReuseItsMemoryAfterThePass) {
  on_gpus(two_per_bucket, [](GpuRank& self) {
    GpuTrainer trainer(self);
    Gate gate = self.stall(self.main);
    trainer.backward(10, self.side);
    if (self.rank == 0) trainer.reuse_on_side_stream();
    gate.open();
    EXPECT_EQ(trainer.values()[3], self.rank == 0 ? 100 : 13);
  });
}

TEST(GpuReducer, AlsoAfterAPassThatRaised) {
  on_gpus(two_per_bucket, [](GpuRank& self) {
    GpuTrainer trainer(self);
    Gate gate = self.stall(self.main);
    trainer.optimizer->on_zero_grad();
    trainer.produce(3, 10, self.side);
    trainer.produce(2, 10, self.main);
    EXPECT_TRUE(eventually([&] { return std::ranges::count(self.trace(), "ncclAllReduce 20") == 1; }));
    trainer.registry->abandon_pass();
    if (self.rank == 0) trainer.reuse_on_side_stream();
    gate.open();
    EXPECT_EQ(trainer.values()[3], self.rank == 0 ? 100 : 13);
  });
}

TEST(GpuReducer, ARankInJoinServesBucketsOfBothDevices) {
  on_gpus(two_per_bucket, [](GpuRank& self) {
    GpuTrainer trainer(self, {.compression = Compression::kFloat16});
    if (self.rank == 0) {
      trainer.backward(9);
      EXPECT_THAT(trainer.values(), ElementsAre(5, 5.5, 6, 6.5));
    }
    EXPECT_EQ(self.runtime->join(), 0);
  });
}

}  // namespace
}  // namespace hvd::test
