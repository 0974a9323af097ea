// Collectives that have been queued on the GPU, and do not end there.

#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

using namespace std::chrono_literals;

/// Like `on_gpus`, for a job that may fail. Returns the warnings of all ranks.
std::vector<std::string> warnings_of_job(const Options& options, const std::function<void(GpuRank&)>& body) {
  const std::string job = unique_job();
  std::mutex mutex;
  std::vector<std::string> warnings;
  on_threads(2, [&](int rank) {
    GpuRank self(launch_of(job, rank, 2), rank, options);
    body(self);
    self.runtime->shutdown();
    const std::scoped_lock lock(mutex);
    warnings.insert(warnings.end(), self.warnings.begin(), self.warnings.end());
  });
  return warnings;
}

/// Both ranks' communicators stop moving data.
void hang(GpuRank& self) {
  self.runtime->barrier();
  emulator::hang_nccl(self.gpu);
}

/// The rank that gives the job up tells the other why, which may yet hear of its end first.
void expect_stall(GpuRank& self, const std::string& text) {
  const auto error = error_of([&] { self.runtime->barrier(); });
  ASSERT_TRUE(error);
  if (error->code() == ErrorCode::kPeerLost) return;
  EXPECT_TRUE(is_error(error, ErrorCode::kStall, text));
}

constexpr Duration kStallLimit = 3s;

TEST(GpuStall, IsReportedAndEndedWhileAllRanksWaitForTheirStreams) {
  const auto warnings =
      warnings_of_job({.stall_warning = 1s, .stall_shutdown = kStallLimit}, [](GpuRank& self) {
        self.warm_up();
        hang(self);
        const Tensor loss = self.upload({1});
        self.perform({.inputs = {loss}, .name = "loss"});
        self.read(loss);
        expect_stall(self, "allreduce 'loss' on its GPU");
      });
  const auto names_it = AllOf(HasSubstr("allreduce 'loss' on its GPU"), HasSubstr("NCCL_DEBUG=INFO"));
  EXPECT_THAT(warnings, Contains(AllOf(names_it, HasSubstr("The job goes on waiting, and fails after 3 s"))));
  EXPECT_THAT(warnings, Contains(AllOf(names_it, HasSubstr("undefined"),
                                       HasSubstr("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"))));
}

TEST(GpuStall, OfASendEndsAShutdown) {
  const auto warnings = warnings_of_job({.stall_shutdown = kStallLimit}, [](GpuRank& self) {
    const Collective message{.kind = self.rank == 0 ? Kind::kSend : Kind::kReceive,
                             .inputs = {self.upload({1})},
                             .root = 1 - self.rank};
    self.perform(message);
    self.read(message.inputs[0]);
    hang(self);
    self.perform(message);
  });
  EXPECT_THAT(warnings, Contains(AllOf(HasSubstr("undefined"), HasSubstr("send"), HasSubstr("on its GPU"))));
}

TEST(GpuStall, EndsALaunchThatAFullQueueBlocks) {
  const ChosenNccl nccl({.queue_depth = 2});
  const auto warnings = warnings_of_job({.stall_shutdown = kStallLimit}, [](GpuRank& self) {
    self.warm_up();
    hang(self);
    const Tensor tensor = self.upload({1});
    self.perform({.inputs = {tensor}});
    self.perform({.inputs = {tensor}});
    EXPECT_TRUE(error_of([&] { self.perform({.inputs = {tensor}, .name = "third"}); }));
  });
  EXPECT_THAT(warnings, Contains(AllOf(HasSubstr("undefined"), HasSubstr("stalled"), HasSubstr("'third'"))));
}

TEST(GpuStall, ATimeLimitHoldsForQueuedWorkToo) {
  const auto warnings = warnings_of_job({}, [](GpuRank& self) {
    const int group = self.runtime->add_group("all", {0, 1}, 1min, {});
    self.sum(1, group);
    hang(self);
    const Tensor tensor = self.upload({1});
    self.perform({.inputs = {tensor}, .set = group, .time_limit = 2s});
    self.read(tensor);
    expect_stall(self, "Timed out after 2 s");
  });
  EXPECT_THAT(warnings, Contains(AllOf(HasSubstr("on its GPU"), HasSubstr("raise the timeout"))));
}

TEST(GpuStall, NamesTheRankWhoseOwnKernelTakesLongAndGoesOn) {
  std::atomic<bool> has_warned = false;
  const auto on_warning = [&](const std::string& text) {
    if (text.find("'loss' on its GPU for rank 1.\n  rank 1: has made this call, but its GPU is still busy") !=
        std::string::npos)
      has_warned = true;
  };
  on_gpus({.options = {.stall_warning = 200ms}, .on_warning = on_warning}, [&](GpuRank& self) {
    self.warm_up();
    std::optional<Gate> gate;
    if (self.rank == 1) gate = self.stall(self.current);
    const Tensor loss = self.upload({1});
    self.perform({.inputs = {loss}, .name = "loss"});
    if (gate) {
      EXPECT_TRUE(eventually([&] { return has_warned.load(); }));
      gate->open();
    }
    EXPECT_THAT(self.read(loss), ElementsAre(2));
  });
}

TEST(GpuStall, AGpuThatIsFarBehindButGetsOnRaisesNoAlarm) {
  constexpr int kSteps = 40;  // Together they take longer than the limit.
  const auto warnings = warnings_of_job({.stall_shutdown = kStallLimit}, [](GpuRank& self) {
    self.warm_up();
    const Tensor tensor = self.upload({0.0F});
    for (int step = 0; step < kSteps; ++step) {
      self.in_context([&] {
        cuLaunchHostFunc(
            self.current, [](void*) { std::this_thread::sleep_for(100ms); }, nullptr);
      });
      self.perform({.inputs = {tensor}});
    }
    self.read(tensor);
    EXPECT_EQ(self.sum(1), 2);
    self.runtime->barrier();
  });
  EXPECT_THAT(warnings, IsEmpty());
}

TEST(GpuStall, ASteadyCollectiveMakesNoEvent) {
  GpuRank self({}, 0);
  self.warm_up();
  self.warm_up();
  const int made = emulator::created_events();
  for (int step = 0; step < 10; ++step) self.sum(1);
  EXPECT_GT(made, 0);
  EXPECT_EQ(emulator::created_events(), made);
}

TEST(GpuStall, WatchingLeavesAGraphCaptureAlone) {
  std::atomic<bool> has_warned = false;
  const auto on_warning = [&](const std::string& text) {
    if (text.find("on its GPU") != std::string::npos) has_warned = true;
  };
  on_gpus({.options = {.stall_warning = 200ms}, .on_warning = on_warning}, [&](GpuRank& self) {
    self.warm_up();
    Gate gate = self.stall(self.current);
    self.in_context([&] { cuStreamBeginCapture(self.side, CU_STREAM_CAPTURE_MODE_GLOBAL); });
    self.perform({.inputs = {self.upload({1})}});
    EXPECT_TRUE(eventually([&] { return has_warned.load(); }));
    self.in_context([&] { cuStreamEndCapture(self.side, nullptr); });
    gate.open();
  });
}

}  // namespace
}  // namespace hvd::test
