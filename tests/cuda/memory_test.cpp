// Where results and buffers come from, and what happens when a GPU is full.

#include <map>

#include "ops/cuda/allocation.h"
#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

constexpr int64_t kRows = 6000;
constexpr std::array kKindsWithResults{Kind::kAllgather, Kind::kGather, Kind::kScatter, Kind::kAlltoall,
                                       Kind::kReducescatter};

/// Like torch's, it hands a freed block out again at once, but only for the same stream.
class CachingAllocator {
 public:
  CachingAllocator() = default;
  CachingAllocator(const CachingAllocator&) = delete;
  CachingAllocator& operator=(const CachingAllocator&) = delete;
  ~CachingAllocator() {
    for (const auto& [key, address] : cached_) cuMemFree(address);
  }

  Cluster cluster(int size) {
    return {.size = size, .options = {.gpu_allocator = [this](size_t bytes, int /*gpu*/, CUstream stream) {
                            return allocate(bytes, stream);
                          }}};
  }

  std::shared_ptr<void> allocate(size_t size, CUstream stream) {
    const std::scoped_lock lock(mutex_);
    const auto cached = cached_.extract({stream, size});
    CUdeviceptr address = cached ? cached.mapped() : 0;
    if (!cached && cuMemAlloc(&address, size) != CUDA_SUCCESS) return nullptr;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<void*>(address), [this, stream, size, address](void* /*data*/) {
              const std::scoped_lock freeing(mutex_);
              cached_.insert({{stream, size}, address});
            }};
  }

  size_t cached_for(CUstream stream) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::count_if(cached_, [&](const auto& entry) { return entry.first.first == stream; });
  }

 private:
  std::mutex mutex_;
  std::multimap<std::pair<CUstream, size_t>, CUdeviceptr> cached_;
};

/// Runs `body` with no memory free on this rank's GPU, if `is_full`.
void with_full_gpu(const GpuRank& self, bool is_full, const std::function<void()>& body) {
  if (is_full) emulator::limit_memory(self.gpu, 0);
  body();
  emulator::limit_memory(self.gpu, emulator::kNoLimit);
}

/// Every second element of a tensor, which therefore needs a copy.
Tensor every_second(Tensor tensor) {
  tensor.shape[0] /= 2;
  tensor.strides = {2};
  return tensor;
}

TEST(GpuMemory, ResultsAreBlocksOfTheCallersStreamAndBuffersOfTheRuntimes) {
  CachingAllocator allocator;
  on_gpus(allocator.cluster(2), [&](GpuRank& self) {
    self.current = self.side;
    for (const Kind kind : kKindsWithResults) {
      const Handle done = self.perform({.kind = kind, .inputs = {every_second(self.upload(Floats(8, 3)))}});
      const ops::OwnedTensor& result = done->results[0];
      EXPECT_EQ(result.device_memory->block().get(), result.view.data);
      EXPECT_THAT(self.read(result.view), testing::Each(kind == Kind::kReducescatter ? 6 : 3));
    }
    self.perform({.inputs = {self.upload({1.0F}), self.upload({2.0F})}});
    EXPECT_EQ(emulator::pooled_bytes(self.gpu), 0);
    EXPECT_GT(allocator.cached_for(self.side), 0);
    EXPECT_GT(allocator.cached_for(self.runtime->streams().gpu()->stream()), 0);
    EXPECT_EQ(self.sum(1), 2);
  });
}

TEST(GpuMemory, AStreamThatTheAllocatorKnowsOutlivesItsRuntimeAndServesTheNext) {
  CachingAllocator allocator;
  std::vector<CUstream> streams;
  for (int run = 0; run < 2; ++run) {
    on_gpus(allocator.cluster(1), [&](GpuRank& self) {
      self.perform({.inputs = {every_second(self.upload(Floats(8, 3)))}});
      streams.push_back(self.runtime->streams().gpu()->stream());
    });
    GpuRank framework({}, 0);
    framework.in_context([&] { EXPECT_EQ(cuStreamSynchronize(streams.back()), CUDA_SUCCESS); });
  }
  EXPECT_EQ(streams[0], streams[1]);
  EXPECT_EQ(allocator.cached_for(streams[0]), 2);
}

TEST(GpuStreams, AResultWaitsForWorkThatTheCallerQueuedOnItsBlockAfterTheSubmission) {
  CachingAllocator allocator;
  on_gpus(allocator.cluster(2), [&](GpuRank& self) {
    self.warm_up();
    std::shared_ptr<void> block;
    self.in_context([&] { block = allocator.allocate(2 * sizeof(float), self.main); });
    const Tensor earlier{.data = static_cast<std::byte*>(block.get()), .shape = {2}};
    Handle operation;
    const auto submit = [&] {
      operation = self.runtime->submit({.kind = Kind::kAllgather, .inputs = {self.upload({1.0F})}});
    };
    if (self.rank == 0) submit();
    Gate gate = self.stall(self.main);
    self.write(earlier, Floats{7, 7});
    if (self.rank == 1) gate.open();
    block.reset();
    self.runtime->barrier();
    if (self.rank == 1) submit();
    self.runtime->wait(*operation);
    if (self.rank == 0) gate.open();
    EXPECT_EQ(operation->results[0].view.data, earlier.data);
    EXPECT_THAT(self.read(operation->results[0].view), ElementsAre(1, 1));
  });
}

/// An allgather of a one, which can only run once the last rank has called `meanwhile` after its submission.
Handle allgather_around(GpuRank& self, const std::function<void()>& meanwhile) {
  const Collective allgather{.kind = Kind::kAllgather, .inputs = {self.upload({1.0F})}, .name = "features"};
  Handle operation;
  if (self.rank == self.size - 1) {
    operation = self.runtime->submit(Collective(allgather));
    meanwhile();
  }
  self.runtime->barrier();
  if (!operation) operation = self.runtime->submit(Collective(allgather));
  EXPECT_TRUE(eventually([&] { return self.runtime->poll(*operation); }));
  return operation;
}

TEST(GpuStall, NamesTheRankWhoseLaterKernelHoldsUpTheBlockOfAResult) {
  CachingAllocator allocator;
  std::atomic<bool> has_warned = false;
  Cluster cluster = allocator.cluster(2);
  cluster.options.stall_warning = std::chrono::milliseconds(200);
  cluster.on_warning = [&](const std::string& text) {
    if (text.find("'features' on its GPU for rank 1.") != std::string::npos) has_warned = true;
  };
  on_gpus(cluster, [&](GpuRank& self) {
    self.warm_up();
    std::optional<Gate> gate;
    const Handle operation = allgather_around(self, [&] { gate = self.stall(self.main); });
    if (gate) {
      EXPECT_TRUE(eventually([&] { return has_warned.load(); }));
      gate->open();
    }
    self.runtime->wait(*operation);
    EXPECT_THAT(self.read(operation->results[0].view), ElementsAre(1, 1));
  });
}

TEST(GpuMemory, AResultKeepsOutOfACaptureThatItsCallerHasBegunSinceTheSubmission) {
  CachingAllocator allocator;
  on_gpus(allocator.cluster(2), [&](GpuRank& self) {
    self.warm_up();
    const Handle operation = allgather_around(self, [&] {
      self.in_context([&] { cuStreamBeginCapture(self.main, CU_STREAM_CAPTURE_MODE_GLOBAL); });
    });
    if (self.rank == 1) self.in_context([&] { cuStreamEndCapture(self.main, nullptr); });
    self.runtime->wait(*operation);
    EXPECT_EQ(operation->results[0].device_memory->block() == nullptr, self.rank == 1);
    EXPECT_THAT(self.read(operation->results[0].view), ElementsAre(1, 1));
  });
}

TEST(GpuStreams, ABufferOnAFullGpuTakesAnIdleBlockOfTheCallersWhichWaitsBeforeItReusesIt) {
  CachingAllocator allocator;
  on_gpus(allocator.cluster(2), [&](GpuRank& self) {
    self.warm_up();
    const Tensor tensor = self.upload(Floats(4, 1));
    Tensor idle{.shape = {2}};
    self.in_context([&] { idle.data = static_cast<std::byte*>(allocator.allocate(8, self.main).get()); });
    std::optional<Gate> gate;
    if (self.rank == 1) gate = self.stall(self.main);
    with_full_gpu(self, true, [&] {
      const Handle operation =
          self.runtime->submit({.inputs = {tensor}, .compression = Compression::kFloat16});
      self.current = self.side;
      self.runtime->wait(*operation);
    });
    self.current = self.main;
    self.write(idle, Floats{7, 7});
    self.runtime->barrier();
    if (gate) gate->open();
    self.current = self.side;
    EXPECT_THAT(self.read(tensor), testing::Each(2));
    EXPECT_THAT(self.warnings, IsEmpty());
    self.current = self.main;
    EXPECT_THAT(self.read(idle), ElementsAre(7, 7));
  });
}

TEST(GpuMemory, NoRoomForAResultIsAnErrorOnAllMembersAfterWhichTheJobGoesOn) {
  CachingAllocator allocator;
  for (const Cluster& cluster : {allocator.cluster(3), Cluster{.size = 3}}) {
    on_gpus(cluster, [](GpuRank& self) {
      self.warm_up();
      const Tensor input = self.upload(Floats(kRows, 1));
      for (const RankSet& full : {RankSet{0, 1, 2}, RankSet{1}}) {
        for (const Kind kind : kKindsWithResults) {
          with_full_gpu(self, full.contains(self.rank), [&] {
            EXPECT_TRUE(fails(ErrorCode::kOutOfMemory,
                              cat("no room for the result on ", full.to_string(), "."),
                              [&] { self.perform({.kind = kind, .inputs = {input}, .root = 1}); }));
          });
          EXPECT_THAT(self.trace(), IsEmpty());
        }
      }
      const Handle gathered = self.perform({.kind = Kind::kAllgather, .inputs = {input}});
      EXPECT_EQ(self.read(gathered->results[0].view), Floats(3 * kRows, 1));
    });
  }
}

TEST(GpuMemory, AGroupGivesBackTheResultsThatDidFitAndARankInJoinServesOn) {
  on_gpus([](GpuRank& self) {
    self.warm_up();
    if (self.rank == 0) {
      Collective both{.kind = Kind::kAllgather,
                      .inputs = {self.upload({1.0F}), self.upload(Floats(kRows, 1))},
                      .tolerates_join = true};
      emulator::limit_memory(self.gpu, kRows);
      const Handle failed = self.runtime->submit(Collective(both));
      EXPECT_TRUE(fails(ErrorCode::kOutOfMemory, "on rank 0", [&] { self.runtime->wait(*failed); }));
      EXPECT_THAT(failed->results, IsEmpty());
      emulator::limit_memory(self.gpu, emulator::kNoLimit);
      EXPECT_EQ(self.read(self.perform(both)->results[1].view), Floats(kRows, 1));
    }
    self.runtime->join();
  });
}

TEST(GpuMemory, ACallerThatHadNoRoomForItsOutputFailsTheCallOnAllMembers) {
  on_gpus([](GpuRank& self) {
    const Tensor tensor = self.upload({1.0F});
    for (const RankSet& full : {RankSet{1}, RankSet{0, 1}}) {
      EXPECT_TRUE(fails(ErrorCode::kOutOfMemory, cat("result on ", full.to_string(), "."), [&] {
        self.perform({.inputs = {tensor}, .lacks_memory = full.contains(self.rank)});
      }));
    }
    EXPECT_THAT(self.read(tensor), ElementsAre(1));
    EXPECT_EQ(self.sum(1), 2);
  });
}

TEST(GpuFallback, BuffersThatDoNotFitTheGpuAreInHostMemoryWithOneWarning) {
  on_gpus([](GpuRank& self) {
    self.warm_up();
    const Tensor spread = self.upload(Floats(4, 1));
    const Tensor dense = self.upload(Floats(4, 1));
    with_full_gpu(self, self.rank == 1, [&] {
      self.perform({.inputs = {every_second(spread), dense}});
      self.perform({.inputs = {dense}, .compression = Compression::kFloat16});
    });
    EXPECT_THAT(self.read(spread), ElementsAre(2, 1, 2, 1));
    EXPECT_EQ(self.read(dense), Floats(4, 4));
    if (self.rank == 0) return;
    EXPECT_THAT(self.warnings,
                ElementsAre(HasSubstr("rank 1's GPU has no room for the buffers of allreduce")));
    EXPECT_FALSE(self.runtime->streams().gpu()->has_spilled());
  });
}

}  // namespace
}  // namespace hvd::test
