// In these tests a gate holds one stream up, so that whatever fails to wait for it gives a wrong value.

#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

/// Keeps NCCL from finishing, on any rank, until `body` has run on all.
void while_rank_1_is_late(GpuRank& self, const std::function<void()>& body) {
  std::optional<Gate> gate;
  if (self.rank == 1) gate = self.stall(self.current);
  body();
  self.runtime->barrier();
  if (gate) gate->open();
}

Handle queued(GpuRank& self, Collective collective) {
  Handle operation = self.runtime->submit(std::move(collective));
  EXPECT_TRUE(eventually([&] { return self.runtime->poll(*operation); }));
  return operation;
}

TEST(GpuStreams, ARequestWaitsForItsProducerAndTheHostForNothing) {
  on_gpus([](GpuRank& self) {
    for (CUstream producer : {self.side, CUstream{nullptr}}) {
      self.current = producer;
      Gate gate = self.stall(producer);
      const Tensor tensor = self.upload({1.0F + self.rank});
      self.perform({.inputs = {tensor}});
      const Handle gathered = self.perform({.kind = Kind::kAllgather, .inputs = {tensor}});
      gate.open();
      EXPECT_THAT(self.read(gathered->results[0].view), ElementsAre(3, 3));
    }
  });
}

TEST(GpuStreams, FusedRequestsEachWaitForTheirOwnProducer) {
  on_gpus([](GpuRank& self) {
    const Handle first = self.runtime->submit({.inputs = {self.upload({1.0F})}}, Schedule::kOnWait);
    self.current = self.side;
    Gate gate = self.stall(self.side);
    const Handle second = self.perform({.inputs = {self.upload({2.0F})}});
    self.runtime->wait(*first);
    gate.open();
    EXPECT_THAT(self.read(first->inputs[0]), ElementsAre(2));
    EXPECT_THAT(self.read(second->inputs[0]), ElementsAre(4));
  });
}

TEST(GpuStreams, AWaitHoldsBackTheStreamThatIsCurrentThenAndNoOther) {
  on_gpus([](GpuRank& self) {
    Handle operation;
    while_rank_1_is_late(self, [&] {
      operation = self.runtime->submit({.inputs = {self.upload({1.0F})}});
      self.current = self.side;
      self.runtime->wait(*operation);
      if (self.rank == 1) return;
      self.in_context([&] { cuStreamSynchronize(self.main); });
      EXPECT_TRUE(uses_tensors(*operation)) << "the producer could reuse the memory under NCCL";
    });
    EXPECT_THAT(self.read(operation->inputs[0]), ElementsAre(2));
    EXPECT_FALSE(uses_tensors(*operation));
  });
}

TEST(GpuStreams, TensorsAreHeldUntilTheirProducerWaits) {
  on_gpus([](GpuRank& self) {
    while_rank_1_is_late(self, [&] {
      const Handle operation = queued(self, {.inputs = {self.upload({1.0F})}});
      EXPECT_TRUE(uses_tensors(*operation));
      self.runtime->wait(*operation);
      EXPECT_FALSE(uses_tensors(*operation));
    });
  });
}

TEST(GpuStreams, AfterADetachTheProducerMayReuseTheMemory) {
  on_gpus([](GpuRank& self) {
    Handle operation;
    while_rank_1_is_late(self, [&] {
      operation = queued(self, {.inputs = {self.upload({1.0F})}});
      if (self.rank == 1) return self.runtime->wait(*operation);
      self.runtime->detach(*operation);
      self.write(operation->inputs[0], Floats{100});
    });
    EXPECT_THAT(self.read(operation->inputs[0]), ElementsAre(self.rank == 0 ? 100 : 2));
  });
}

TEST(GpuStreams, AResultIsFreedOnlyAfterItsReaderHasRun) {
  on_gpus([](GpuRank& self) {
    Handle operation = self.perform({.kind = Kind::kAllgather, .inputs = {self.upload({1.0F + self.rank})}});
    const Tensor copy = self.upload({0.0F, 0.0F});
    Gate gate = self.stall(self.current);
    self.in_context([&] {
      cuMemcpyDtoDAsync(address_of(copy), address_of(operation->results[0].view), copy.size_bytes(),
                        self.current);
    });
    operation->results.clear();
    gate.open();
    EXPECT_THAT(self.read(copy), ElementsAre(1, 2));
  });
}

TEST(GpuStreams, ARankThatLeavesFirstFinishesWhatItHasQueued) {
  const std::string job = unique_job();
  on_threads(2, [&](int rank) {
    GpuRank self(launch_of(job, rank, 2), rank);
    Tensor tensor;
    while_rank_1_is_late(self, [&] {
      tensor = self.upload({5.0F + rank});
      self.perform({.kind = Kind::kBroadcast, .inputs = {tensor}});
    });
    if (rank == 0) self.runtime->shutdown();
    EXPECT_THAT(self.read(tensor), ElementsAre(5));
    self.runtime->shutdown();
    EXPECT_THAT(self.trace(), AllOf(Contains("ncclCommDestroy"), Not(Contains("ncclCommAbort"))));
  });
}

TEST(GpuStreams, TheWayThroughTheHostHearsAnInterruptWhileItWaitsForTheProducer) {
  on_gpus({.shares_one_gpu = true}, [](GpuRank& self) {
    self.warm_up();
    // Lets the background thread fall asleep, so that this one drives.
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    std::optional<Gate> gate = self.stall(self.current);
    const Tensor tensor = self.upload({1.0F + self.rank});
    self.runtime->wait(*self.runtime->submit({.inputs = {tensor}}, Schedule::kOnWait), [&] {
      if (gate) std::exchange(gate, {})->open();
    });
    EXPECT_THAT(self.read(tensor), ElementsAre(3));
  });
}

}  // namespace
}  // namespace hvd::test
