#include <sys/wait.h>

#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

TEST(GpuFailure, APeerThatDiesWithWorkQueuedIsNamedAndTheCallersStreamGoesOn) {
  const std::string job = unique_job();
  const pid_t child = fork();
  const int rank = child == 0 ? 1 : 0;
  GpuRank self(launch_of(job, rank, 2), rank);
  std::optional<Gate> gate;
  if (rank == 1) gate = self.stall(self.current);
  const Tensor tensor = self.upload({1.0F});
  self.perform({.inputs = {tensor}});
  self.runtime->barrier();
  if (rank == 1) raise(SIGKILL);

  // With no operation open, only the background thread can end this wait.
  self.read(tensor);
  EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 1 has died", [&] { self.sum(1); }));
  EXPECT_THAT(self.trace(), Contains("ncclCommAbort"));
  EXPECT_THAT(self.warnings, ElementsAre(HasSubstr("rank 1 has died")));
  waitpid(child, nullptr, 0);
}

TEST(GpuFailure, AnAsynchronousErrorAbortsEveryCommunicatorAndNamesTheRankThatSawIt) {
  const std::string job = unique_job();
  on_threads(3, [&](int rank) {
    GpuRank self(launch_of(job, rank, 3), rank);
    const int pair = self.runtime->add_process_set({0, 2});
    if (rank != 1) self.sum(1, pair);
    Gate gate = self.stall(self.current);
    const Handle operation = self.runtime->submit({.inputs = {self.upload({1.0F})}});
    ASSERT_TRUE(eventually([&] { return self.runtime->poll(*operation); }));
    error_of([&] { self.runtime->barrier(); });
    if (rank == 2) emulator::break_nccl(self.gpu);
    int aborts = 0;
    EXPECT_TRUE(eventually([&] {
      return (aborts += std::ranges::count(self.trace(), "ncclCommAbort")) == (rank == 1 ? 1 : 2);
    }));
    gate.open();

    const auto error = error_of([&] { self.runtime->barrier(); });
    EXPECT_TRUE(rank == 2 ? is_error(error, ErrorCode::kSystem,
                                     "on rank 2, a collective failed with NCCL error 2 (system error")
                          : is_error(error, ErrorCode::kPeerLost, "rank 2"));
    EXPECT_FALSE(uses_tensors(*operation)) << "the error was raised before the GPU had let go";
  });
}

TEST(GpuFailure, ACollectiveThatAPeersAbortHasEndedDoesNotPassForASuccess) {
  const ChosenNccl nccl({.abort_releases_peers = true});
  const std::string job = unique_job();
  std::promise<void> queued;
  on_threads(2, [&](int rank) {
    GpuRank self(launch_of(job, rank, 2), rank);
    self.warm_up();
    emulator::hang_nccl(self.gpu);
    const Tensor loss = self.upload({1.0F});
    self.perform({.inputs = {loss}});
    if (rank == 0) {
      queued.set_value();
    } else {
      queued.get_future().wait();
      emulator::break_nccl(self.gpu);
    }
    EXPECT_THAT(self.read(loss), ElementsAre(1));
    self.runtime->shutdown();
    EXPECT_THAT(self.warnings, ElementsAre(HasSubstr("undefined"), HasSubstr("Do not trust")));
  });
}

TEST(GpuFailure, ABufferThatFitsNeitherTheGpuNorTheHostNamesTheRankAndTheWayOut) {
  GpuRank self({}, 0);
  Tensor expanded = self.upload({1.0F});
  expanded.shape = {int64_t{1} << 40};
  expanded.strides = {0};
  const auto error = error_of([&] { self.perform({.inputs = {expanded}}); });
  EXPECT_TRUE(is_error(error, ErrorCode::kSystem, "on rank 0, cuda:0 is out of memory"));
}

TEST(GpuFallback, TwoRanksOnOneGpuGoThroughTheHostWithOneWarning) {
  on_gpus({.size = 3, .shares_one_gpu = true}, [](GpuRank& self) {
    const int pair = self.runtime->add_process_set({1, 2});
    EXPECT_EQ(self.sum(1), 3);
    EXPECT_EQ(self.sum(2), 6);
    if (self.rank == 0) {
      EXPECT_THAT(self.warnings,
                  ElementsAre(AllOf(HasSubstr("ranks 0 and 1 use the same GPU"), HasSubstr("set_device"))));
    } else {
      EXPECT_EQ(self.sum(1, pair), 2);
      EXPECT_THAT(self.warnings, IsEmpty());
    }
  });
}

TEST(GpuFallback, AResultThatIsTooLongToGoWithTheCallIsKeptUntilItHasBeenCopied) {
  on_gpus({.shares_one_gpu = true}, [](GpuRank& self) {
    const Floats ones(20'000, 1.0F);
    const Tensor tensor = self.upload(ones);
    self.perform({.inputs = {tensor}});
    EXPECT_EQ(self.read(tensor), Floats(ones.size(), 2.0F));
  });
}

TEST(GpuFallback, OneRankWithoutNcclSendsAllThroughTheHost) {
  const std::string job = unique_job();
  on_threads(2, [&](int rank) {
    GpuRank self(launch_of(job, rank, 2), rank, {.nccl_library = rank == 1 ? "libmissing.so" : ""});
    EXPECT_EQ(self.sum(1 + rank), 3);
    EXPECT_THAT(self.trace(), Not(Contains(HasSubstr("nccl"))));
    if (rank == 0) {
      EXPECT_THAT(self.warnings, ElementsAre(AllOf(HasSubstr("rank 1 cannot load NCCL (libmissing.so"),
                                                   HasSubstr("HVDCPP_NCCL_LIBRARY"))));
    }
    self.runtime->barrier();
  });
}

TEST(GpuRefusals, LeaveTheRuntimeUsable) {
  on_gpus([](GpuRank& self) {
    self.warm_up();
    Floats on_host{1};
    const Tensor tensor = self.upload({1.0F});
    Tensor elsewhere = tensor;
    elsewhere.gpu = 7;
    EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, "is on cuda:7, but this rank works with",
                      [&] { self.perform({.inputs = {elsewhere}}); }));
    EXPECT_TRUE(fails(ErrorCode::kUnsupported, "both CPU and CUDA", [&] {
      self.perform({.inputs = {tensor, view_of(on_host)}});
    }));
    EXPECT_TRUE(fails(ErrorCode::kMismatch, "CPU/GPU device selection",
                      [&] { self.perform({.inputs = {self.rank == 0 ? tensor : view_of(on_host)}}); }));

    self.in_context([&] { cuStreamBeginCapture(self.current, CU_STREAM_CAPTURE_MODE_GLOBAL); });
    EXPECT_TRUE(fails(ErrorCode::kUnsupported, "CUDA graph", [&] { self.perform({.inputs = {tensor}}); }));
    self.in_context([&] { cuStreamEndCapture(self.current, nullptr); });
    EXPECT_EQ(self.sum(1), 2);
  });
}

TEST(GpuRefusals, AGpuThatDoesNotExistIsNamed) {
  GpuRank self({}, 0);
  Tensor tensor = self.upload({1.0F});
  tensor.gpu = emulator::kGpus;
  EXPECT_TRUE(
      fails(ErrorCode::kInvalidArgument, "there is no cuda:8", [&] { self.perform({.inputs = {tensor}}); }));
  EXPECT_EQ(self.sum(1), 1);
}

}  // namespace
}  // namespace hvd::test
