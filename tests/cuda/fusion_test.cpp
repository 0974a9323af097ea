#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

constexpr int kLargeCount = 1 << 20;

/// The runtime looks for a profiler once, so the emulated one must be named before any test runs.
const int profiler_named = setenv("NVTX_INJECTION64_PATH", "libcuda.so.1", 1);

std::vector<Tensor> small_tensors(GpuRank& self, int count) {
  std::vector<Tensor> tensors(count);
  for (int i = 0; i < count; ++i) tensors[i] = self.upload(Floats(5, i + 2 * self.rank));
  return tensors;
}

TEST(GpuFusion, LooseRequestsThatAreReadyTogetherBecomeOnePackOneAllreduceAndOneUnpack) {
  on_gpus([](GpuRank& self) {
    self.warm_up();
    std::vector<Handle> pending;
    if (self.rank == 0) {
      for (const Tensor& tensor : small_tensors(self, 100)) {
        pending.push_back(self.runtime->submit({.inputs = {tensor}, .op = ReduceOp::kAverage}));
      }
    }
    // Rank 1's join makes them all ready at one stroke.
    self.runtime->barrier();
    self.runtime->join();
    if (self.rank == 1) return;
    for (const Handle& operation : pending) self.runtime->wait(*operation);
    EXPECT_THAT(self.trace(), ElementsAre("kernel", "ncclAllReduce 3188", "kernel"));
    for (int i = 0; i < 100; ++i) EXPECT_EQ(self.read(pending[i]->inputs[0]), Floats(5, i / 2.0F));
  });
}

TEST(GpuFusion, ThePrescaleSparesADetachedRequestThatIsFusedWithALiveOne) {
  on_gpus([](GpuRank& self) {
    std::vector<Handle> pending;
    for (const bool detached : {true, false}) {
      if (self.rank == 1) break;
      pending.push_back(self.runtime->submit(
          {.inputs = {self.upload({3.0F})}, .op = ReduceOp::kProduct, .prescale = 2, .detached = detached}));
    }
    self.runtime->barrier();
    self.runtime->join();
    if (self.rank == 1) return;
    self.runtime->wait(*pending[1]);
    EXPECT_THAT(self.trace(), Contains("ncclAllReduce 20"));
    EXPECT_THAT(self.read(pending[0]->inputs[0]), ElementsAre(3));
    EXPECT_THAT(self.read(pending[1]->inputs[0]), ElementsAre(6));
  });
}

TEST(GpuFusion, AGroupIsOnePackOneAllreduceAndOneUnpackHoweverLongItIs) {
  on_gpus([](GpuRank& self) {
    self.warm_up();
    // As many as the arguments hold, one more, and more than one copy to the device takes.
    for (const int count : {168, 169, 2800}) {
      const Tensor all = self.upload(Floats(2 * count, 1 + self.rank));
      std::vector<Tensor> tensors(count, all);
      Floats expected(2 * count, 1 + self.rank);
      for (size_t i = 0; i < tensors.size(); ++i) {
        tensors[i].data += 2 * i * sizeof(float);
        tensors[i].shape = {1};
        expected[2 * i] = 22.5;
      }
      self.perform({.inputs = tensors, .op = ReduceOp::kAverage, .prescale = 3, .postscale = 5});
      EXPECT_THAT(self.trace(), ElementsAre("kernel", cat("ncclAllReduce ", 16 * count - 12), "kernel"));
      EXPECT_EQ(self.read(all), expected);
      self.trace();
    }
  });
}

TEST(GpuFusion, AFloat32AverageTakesNoPassOfItsOwn) {
  for (const Cluster& cluster : {Cluster{.size = 2}, Cluster{.size = 3}, Cluster{.shares_one_gpu = true}}) {
    on_gpus(cluster, [](GpuRank& self) {
      self.warm_up();
      // With two ranks the reciprocal is exact, so a small tensor needs no kernel either.
      const int count = self.size == 2 ? 6 : kLargeCount + 2;
      for (const Kind kind : {Kind::kReducescatter, Kind::kReduce, Kind::kAllreduce}) {
        const Tensor input = self.upload(Floats(count, 6 * self.rank));
        const Handle done = self.perform({.kind = kind, .inputs = {input}, .op = ReduceOp::kAverage});
        EXPECT_THAT(self.trace(), Not(Contains("kernel")));
        if (done->only_reads) continue;
        const Floats result = self.read(done->results.empty() ? input : done->results[0].view);
        EXPECT_TRUE(result == Floats(result.size(), 3 * (self.size - 1))) << name_of(kind);
      }
    });
  }
}

TEST(GpuFusion, ARankInJoinAveragesLikeTheOthersAlthoughItDoesNotPrescale) {
  on_gpus([](GpuRank& self) {
    for (const double postscale : {1.0, 5.0}) {
      if (self.rank == 1) break;
      const Tensor tensor = self.upload({3.0F});
      self.perform({.inputs = {tensor}, .op = ReduceOp::kAverage, .prescale = 4, .postscale = postscale});
      EXPECT_THAT(self.read(tensor), ElementsAre(6 * postscale));
    }
    self.runtime->join();
  });
}

TEST(GpuFusion, ALargeTensorIsReducedInPlace) {
  on_gpus([](GpuRank& self) {
    self.warm_up();
    std::vector<Tensor> tensors = small_tensors(self, 2);
    tensors.push_back(self.upload(Floats(kLargeCount, 1 + self.rank)));
    self.perform({.inputs = {tensors[2]}});
    EXPECT_THAT(self.trace(), ElementsAre("ncclAllReduce 4194304"));

    self.perform({.inputs = tensors, .op = ReduceOp::kAverage, .prescale = 4});
    EXPECT_THAT(self.trace(), ElementsAre("kernel", "ncclAllReduce 52", "ncclAllReduce 4194304", "kernel"));
    EXPECT_EQ(self.read(tensors[1]), Floats(5, 8));
    EXPECT_TRUE(self.read(tensors[2]) == Floats(kLargeCount, 12));
  });
}

TEST(GpuFusion, CompressionHalvesTheBytesInTheSameTwoKernels) {
  on_gpus([](GpuRank& self) {
    self.warm_up();
    for (const auto& [compression, rounded] :
         {std::pair(Compression::kFloat16, 1.00390625F), {Compression::kBFloat16, 1.0F}}) {
      const Tensor tensor = self.upload({1.00380F, -3, 0x1p-3F});
      self.perform({.inputs = {tensor}, .op = ReduceOp::kAverage, .compression = compression});
      EXPECT_THAT(self.trace(), ElementsAre("kernel", "ncclAllReduce 6", "kernel"));
      EXPECT_THAT(self.read(tensor), ElementsAre(rounded, -3, 0x1p-3F));
      self.trace();
    }
  });
}

TEST(GpuFusion, RanksThatCompressDifferentlyAreTold) {
  on_gpus([](GpuRank& self) {
    const auto compression = self.rank == 0 ? Compression::kFloat16 : Compression::kNone;
    EXPECT_TRUE(fails(ErrorCode::kMismatch, "ranks disagree on the compression",
                      [&] { self.perform({.inputs = {self.upload({1.0F})}, .compression = compression}); }));
    EXPECT_EQ(self.sum(1), 2);
  });
}

TEST(GpuFusion, CpuAndCudaRequestsMayBePendingTogether) {
  on_gpus([](GpuRank& self) {
    Floats on_host{1};
    const Handle first = self.runtime->submit(sum_of(on_host), Schedule::kOnWait);
    EXPECT_EQ(self.sum(2), 4);
    self.runtime->wait(*first);
    EXPECT_THAT(on_host, ElementsAre(2));
  });
}

TEST(Nvtx, EachOperationHasARangeWithItsName) {
  ASSERT_EQ(profiler_named, 0);
  // Alone, a rank has no other thread that could run the operation.
  on_gpus({.size = 1}, [](GpuRank& self) {
    self.perform({.kind = Kind::kAllgather, .inputs = {self.upload({1.0F})}, .name = "tokens"});
    EXPECT_THAT(emulator::take_ranges(), ElementsAre("push hvdcpp allgather 'tokens'", "pop"));
  });
}

}  // namespace
}  // namespace hvd::test
