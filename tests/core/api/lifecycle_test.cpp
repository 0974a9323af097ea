#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <fstream>
#include <thread>

#include "job.h"

namespace hvd::test {
namespace {

using namespace std::chrono_literals;

void reduce_one(Runtime& runtime, const std::string& name = "") {
  std::array value = {1};
  runtime.allreduce(value, {.name = name});
}

/// A line of /proc/self/status, such as the mask of the signals that have a handler.
uint64_t signal_mask(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) continue;
  status >> word;
  constexpr uint64_t kStandardSignals = (uint64_t{1} << 31) - 1;  // The C library keeps the next for threads.
  return std::stoull(word, nullptr, 16) & kStandardSignals;
}

TEST(Lifecycle, InstallsNoSignalHandler) {
  const uint64_t ignored = signal_mask("SigIgn:");
  Runtime runtime;
  reduce_one(runtime);
  EXPECT_EQ(signal_mask("SigCgt:"), 0);
  EXPECT_EQ(signal_mask("SigIgn:"), ignored);
}

TEST(Lifecycle, KnowsItsPlace) {
  const Runtime runtime;
  EXPECT_EQ(std::to_string(runtime.rank()), std::getenv("HOROVOD_RANK"));
  EXPECT_THAT(
      (std::array{runtime.local_rank(), runtime.local_size(), runtime.cross_rank(), runtime.cross_size()}),
      ElementsAre(runtime.rank(), 3, 0, 1));
  EXPECT_EQ(version(), PACKAGE_VERSION);
}

TEST(Lifecycle, OptionsOverrideTheEnvironment) {
  const bool is_first = Runtime().rank() == 0;
  setenv("HOROVOD_FUSION_THRESHOLD", is_first ? "1" : "2", 1);
  EXPECT_THAT(message_of<MismatchError>([] { Runtime(); }), HasSubstr("HOROVOD_FUSION_THRESHOLD"));
  EXPECT_EQ(Runtime({.fusion_threshold = 4096}).size(), 3);
  unsetenv("HOROVOD_FUSION_THRESHOLD");
}

TEST(Lifecycle, BadOptionsAreRefused) {
  const auto refusal = [](const Options& options) {
    return message_of<InvalidArgumentError>([&] { Runtime{options}; });
  };
  EXPECT_THAT(refusal({.start_timeout = -1s}), HasSubstr("Options::start_timeout is -1"));
  EXPECT_THAT(refusal({.backend = static_cast<Backend>(7)}), HasSubstr("Options::backend"));
  EXPECT_THAT(refusal({.comm = 0, .ranks = {0}}), HasSubstr("both comm and ranks"));
  EXPECT_THAT(refusal({.ranks = {7}}), HasSubstr("from 0 to 2"));
}

TEST(Lifecycle, EveryOptionIsKnownToTheLibrary) {
  const Runtime runtime({.process_sets = {{1}, {0, 2}},
                         .backend = Backend::kSharedMemory,
                         .fusion_threshold = 0,
                         .cache_capacity = 0,
                         .reduce_threads = 1,
                         .nccl_library = "",
                         .start_timeout = 1min,
                         .stall_warning = 1min,
                         .stall_shutdown = 1h,
                         .check_deadlock = false,
                         .replica_check = ReplicaCheck::kWarn,
                         .timeline = "",
                         .log_level = LogLevel::kError});
  EXPECT_THAT(runtime.initial_process_sets().at(1).ranks(), ElementsAre(0, 2));
}

TEST(Lifecycle, TheJobCanShrink) {
  const int rank = Runtime().rank();
  const Runtime part({.ranks = rank == 1 ? std::vector{1} : std::vector{2, 0}});
  EXPECT_EQ(part.size(), rank == 1 ? 1 : 2);
  EXPECT_EQ(part.rank(), rank == 0 ? 1 : 0);
}

TEST(Lifecycle, TheOneTbbPluginIsFoundBesideTheLibrary) {
  Runtime runtime({.reduce_threads = 2});
  std::vector<float> large(4 << 20, 1);
  runtime.allreduce(large, {.op = Op::kSum});
  EXPECT_EQ(large.back(), 3);
  std::ifstream maps("/proc/self/maps");
  std::string line;
  while (std::getline(maps, line) && !line.ends_with("/libhvdcpp_tbb.so")) continue;
  EXPECT_TRUE(maps.good());
}

TEST(Lifecycle, ARankThatLeavesIsNamed) {
  Runtime runtime;
  const ProcessSet stayers = runtime.add_process_set({0, 2});
  if (!stayers.included()) return;
  try {
    reduce_one(runtime);
    ADD_FAILURE() << "rank 1 took part";
  } catch (const PeerLostError& error) {
    EXPECT_EQ(error.peer(), 1);
  }
  runtime.barrier(stayers);
}

TEST(Lifecycle, HandlesResultsAndSetsMayOutliveTheRuntime) {
  std::optional<Runtime> runtime(std::in_place);
  std::array value = {runtime->rank()};
  const ProcessSet set = runtime->add_process_set({0, 1});
  const Tensor ranks = runtime->allgather(value);
  Pending<> unmatched = runtime->allreduce_async(value, {.name = std::to_string(value[0])});
  runtime->barrier();  // Once a rank has left, the others could not even submit.
  runtime.reset();
  EXPECT_THROW(unmatched.wait(), Error);
  EXPECT_THAT(ranks.span<int>(), ElementsAre(0, 1, 2));
  EXPECT_THAT(message_of<InvalidArgumentError>([&] { Runtime().barrier(set); }),
              HasSubstr("another Runtime"));
}

TEST(Lifecycle, NothingRunsAfterShutdown) {
  Runtime runtime;
  runtime.shutdown();
  EXPECT_THROW(reduce_one(runtime), NotRunningError);
  EXPECT_EQ(runtime.size(), 3);
}

TEST(Lifecycle, AnInterruptEndsAWaitAndLeavesTheJob) {
  struct Cancelled {};
  std::atomic<bool> is_cancelled = false;
  Runtime runtime({.check_deadlock = false, .interrupt = [&] {
                     if (is_cancelled) throw Cancelled();
                   }});
  if (runtime.rank() != 0) {
    EXPECT_THROW(reduce_one(runtime, "the others'"), PeerLostError);
    return;
  }
  is_cancelled = true;
  EXPECT_THROW(reduce_one(runtime, "rank 0's"), Cancelled);
  EXPECT_THROW(reduce_one(runtime), NotRunningError);
}

TEST(Lifecycle, AForkedChildLeavesItsParentsRuntimeAlone) {
  std::optional<Runtime> runtime(std::in_place);
  const pid_t child = fork();
  if (child == 0) {
    const bool is_refused =
        message_of<NotRunningError>([&] { reduce_one(*runtime); }).starts_with("this process was forked");
    runtime.reset();
    _exit(is_refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  reduce_one(*runtime);
}

TEST(Lifecycle, AChildsOwnRuntimeIsAJobOfOneRank) {
  Runtime runtime;
  const pid_t child = fork();
  if (child == 0) _exit(Runtime().size());
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(WEXITSTATUS(status), 1);
  reduce_one(runtime);
}

TEST(Lifecycle, AStructFromNewerHeadersIsRefusedOnlyIfItsNewFieldIsUsed) {
  const Runtime runtime;
  struct Newer {
    c_abi::Collective known{.size = sizeof(Newer)};
    int64_t added = 1;
  } call;
  c_abi::Operation* operation = nullptr;
  const auto submit = [&] {
    detail::check(c_abi::hvdcpp_submit(session_of(runtime)->runtime(), &call.known, &operation));
  };
  EXPECT_THAT(message_of<UnsupportedError>(submit), HasSubstr("does not have"));
  call.added = 0;
  submit();
  detail::check(c_abi::hvdcpp_wait(operation));
  c_abi::hvdcpp_free_operation(operation);
}

TEST(Lifecycle, RankZeroWritesATimeline) {
  const std::string path = testing::TempDir() + "timeline." + std::to_string(getpid());
  Runtime runtime;
  runtime.start_timeline(path);
  runtime.barrier();
  reduce_one(runtime, "traced");
  runtime.stop_timeline();
  runtime.shutdown();
  std::string trace;
  std::getline(std::ifstream(path), trace, '\0');
  EXPECT_EQ(trace.find("traced") != std::string::npos, runtime.rank() == 0);
  unlink(path.c_str());
}

TEST(Watchdog, RanksThatWaitForEachOtherGetADeadlockError) {
  Runtime runtime;
  EXPECT_THAT(message_of<DeadlockError>([&] { reduce_one(runtime, runtime.rank() == 0 ? "left" : "right"); }),
              AllOf(HasSubstr("'left'"), HasSubstr("'right'")));
}

TEST(Watchdog, AStallIsLoggedThroughTheSinkAndThenFails) {
  std::mutex mutex;
  std::string warnings;
  const auto log = [&](LogLevel level, std::string_view text) {
    const std::scoped_lock lock(mutex);
    if (level == LogLevel::kWarning) warnings += text;
    throw std::runtime_error("a sink that throws does no harm");
  };
  Runtime runtime({.stall_warning = 500ms, .stall_shutdown = 3s, .check_deadlock = false, .log = log});
  const int rank = runtime.rank();
  EXPECT_THROW(reduce_one(runtime, rank == 0 ? "left" : "right"), StallError);
  runtime.shutdown();
  EXPECT_THAT(Runtime().allgather(std::span(warnings)).to_vector<char>(), testing::Contains('\''));
}

}  // namespace
}  // namespace hvd::test
