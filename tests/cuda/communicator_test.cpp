// How communicators are made, used, aborted and closed, on each kind of NCCL.

#include <sys/wait.h>

#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

using namespace std::chrono_literals;

struct NcclKind {
  const char* name;
  int version;
  /// The value of NCCL_COMM_BLOCKING, if it is set.
  const char* blocking = nullptr;
};

void PrintTo(const NcclKind& kind, std::ostream* out) { *out << kind.name; }  // NOLINT: GoogleTest's name.

constexpr NcclKind kOldNccl{"V2_20", 22005};
constexpr NcclKind kFirstBlockingNccl{"V2_22", 22203};
constexpr NcclKind kNewNccl{"V2_28", 22809};
constexpr NcclKind kForcedNonBlocking{"V2_28_NonBlocking", 22809, "0"};

class OfKind {
 public:
  explicit OfKind(const NcclKind& kind, emulator::NcclTraits traits = {})
      : chosen_((traits.version = kind.version, traits)) {
    if (kind.blocking != nullptr) setenv("NCCL_COMM_BLOCKING", kind.blocking, 1);
  }
  OfKind(const OfKind&) = delete;
  OfKind& operator=(const OfKind&) = delete;
  ~OfKind() { unsetenv("NCCL_COMM_BLOCKING"); }

 private:
  ChosenNccl chosen_;
};

void pass_from_first(GpuRank& self, const Tensor& tensor, int other = 1) {
  self.perform({.kind = self.rank == 0 ? Kind::kSend : Kind::kReceive,
                .inputs = {tensor},
                .root = self.rank == 0 ? other : 0});
}

TEST(GpuNccl, ASteadyCollectiveNeedsNoOtherThread) {
  for (const NcclKind& kind : {kOldNccl, kFirstBlockingNccl, kNewNccl}) {
    SCOPED_TRACE(kind.name);
    const OfKind nccl(kind);
    on_gpus([](GpuRank& self) {
      self.warm_up();
      EXPECT_EQ(self.sum(1), 2);
      EXPECT_THAT(self.trace(), ElementsAre("ncclAllReduce 4", "cuStreamSynchronize"));
    });
  }
}

TEST(GpuNccl, ASteadySendNeedsNoOtherThread) {
  on_gpus([](GpuRank& self) {
    const Tensor tensor = self.upload({1});
    pass_from_first(self, tensor);
    self.trace();
    pass_from_first(self, tensor);
    EXPECT_THAT(self.trace(), ElementsAre(self.rank == 0 ? "ncclSend 4" : "ncclRecv 4"));
  });
}

TEST(GpuNccl, IsCorrectWhateverNcclCommBlockingSays) {
  for (const NcclKind& kind : {kForcedNonBlocking, kOldNccl, NcclKind{"V2_20_Blocking", 22005, "1"}}) {
    SCOPED_TRACE(kind.name);
    const OfKind nccl(kind, {.teardown = 50ms});
    on_gpus([&](GpuRank& self) {
      EXPECT_EQ(self.sum(1 + self.rank), 3);
      const Tensor tensor = self.upload({5.0F + self.rank});
      pass_from_first(self, tensor);
      EXPECT_THAT(self.read(tensor), ElementsAre(5));
      const auto trace = self.trace();
      const bool blocks = kind.blocking != nullptr && kind.blocking[0] == '1';
      EXPECT_EQ(std::ranges::count(trace, "hand-off") == 0, blocks);
      EXPECT_EQ(std::ranges::count(trace, "NCCL starts a thread") == 0, blocks);
    });
    EXPECT_THAT(emulator::take_trace(0), ElementsAre("ncclCommDestroy", "ncclCommDestroy"));
  }
}

struct GpuDeadPeer : testing::TestWithParam<NcclKind> {
  /// Rank 1 dies where NCCL connects for the `fatal`th time in `calls`, which must fail on rank 0.
  static void run(int fatal, const std::function<void(GpuRank&)>& calls) {
    const OfKind nccl(GetParam(), {.before_connecting = [fatal, count = std::make_shared<int>()](int gpu) {
                        if (gpu == 1 && ++*count == fatal) raise(SIGKILL);
                      }});
    const std::string job = unique_job();
    const pid_t child = fork();
    const int rank = child == 0 ? 1 : 0;
    GpuRank self(launch_of(job, rank, 2), rank);
    EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 1 has died", [&] { calls(self); }));
    if (child == 0) _exit(1);
    EXPECT_THAT(self.trace(), Contains("ncclCommAbort"));
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status));
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuDeadPeer,
                         testing::Values(kOldNccl, kFirstBlockingNccl, kNewNccl, kForcedNonBlocking),
                         testing::PrintToStringParamName());

TEST_P(GpuDeadPeer, AbortsACommunicatorThatIsBeingMade) {
  run(1, [](GpuRank& self) { self.sum(1); });
}

TEST_P(GpuDeadPeer, AbortsAFirstUseThatConnects) {
  run(2, [](GpuRank& self) {
    // Older versions connect late only for a send.
    if (GetParam().version < kFirstBlockingNccl.version) return pass_from_first(self, self.upload({1}));
    self.sum(1);
  });
}

TEST_P(GpuDeadPeer, AbortsAFirstSendOnTheBackgroundThread) {
  run(2, [](GpuRank& self) {
    const Handle operation = self.runtime->submit({.kind = self.rank == 0 ? Kind::kSend : Kind::kReceive,
                                                   .inputs = {self.upload({1})},
                                                   .root = 1 - self.rank});
    self.runtime->wait_for(*operation, 1min, {});
  });
}

TEST(GpuNccl, ACallerCanBeInterruptedWhileACommunicatorIsMade) {
  std::atomic<bool> is_interrupted = false;
  const ChosenNccl nccl({.before_connecting = [&](int gpu) {
    if (gpu == 1) eventually([&] { return is_interrupted.load(); });
  }});
  const std::string job = unique_job();
  on_threads(2, [&](int rank) {
    GpuRank self(launch_of(job, rank, 2), rank);
    if (rank == 1) {
      EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 0", [&] { self.sum(1); }));
      return;
    }
    const Handle operation = self.runtime->submit({.inputs = {self.upload({1})}}, Schedule::kOnWait);
    const auto once_in_nccl = [&, has_begun = false]() mutable {
      has_begun = has_begun || std::ranges::count(self.trace(), "ncclCommInitRankConfig") > 0;
      if (has_begun) interrupt();
    };
    EXPECT_THROW(self.runtime->wait(*operation, once_in_nccl), Interrupted);
    EXPECT_TRUE(eventually([&] { return operation->is_done(); }));
    is_interrupted = true;
  });
}

TEST(GpuNccl, ASlowTeardownOfSetsAndPairsIsNoFailure) {
  const ChosenNccl nccl({.teardown = 1200ms});
  const std::string job = unique_job();
  on_threads(3, [&](int rank) {
    GpuRank self(launch_of(job, rank, 3), rank);
    const int pair = self.runtime->add_process_set({0, 1});
    EXPECT_EQ(self.sum(1), 3);
    if (rank < 2) self.sum(1, pair);
    if (rank != 1) pass_from_first(self, self.upload({1}), 2);
    self.runtime->barrier();
    self.trace();
    self.runtime->shutdown();
    EXPECT_THAT(self.trace(), AllOf(testing::Each("ncclCommDestroy"), testing::SizeIs(rank == 0 ? 3 : 2)));
    EXPECT_THAT(self.warnings, IsEmpty());
  });
}

}  // namespace
}  // namespace hvd::test
