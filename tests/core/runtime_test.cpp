#include "core/runtime.h"

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <filesystem>
#include <latch>
#include <numeric>

#include "tests/support/errors.h"
#include "tests/support/random.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

using namespace core;

Floats result_of(const Operation& operation) {
  const Tensor& result = operation.results.at(0).view;
  const auto* first = reinterpret_cast<const float*>(result.data);
  return {first, first + ops::element_count(result.shape)};
}

// GoogleTest runs suites named *DeathTest first, while the process has one thread and can safely fork.
TEST(RuntimeDeathTest, AKilledRankIsNamedToThoseWhoWaitAndThoseWhoPoll) {
  const std::string job = unique_job();
  const pid_t victim = fork();
  ASSERT_GE(victim, 0);
  if (victim == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    static_cast<void>(error_of([&] {
      const Runtime runtime(launch_of(job, 2, 3), {});
      while (true) pause();
    }));
    _exit(1);
  }
  std::latch submitted(2);
  on_threads(2, [&](int rank) {
    Runtime runtime(launch_of(job, rank, 3), {});
    Floats values{1};
    const Handle operation = runtime.submit(sum_of(values, "loss"));
    submitted.arrive_and_wait();
    if (rank == 0) kill(victim, SIGKILL);
    EXPECT_TRUE(rank == 0 || eventually([&] { return runtime.poll(*operation); }));
    const auto error = error_of([&] { runtime.wait(*operation); });
    ASSERT_TRUE(is_error(error, ErrorCode::kPeerLost, "allreduce 'loss': rank 2 has died"));
    EXPECT_EQ(error->peer(), 2);
    EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 2 has died", [&] { runtime.barrier(); }));
  });
  kill(victim, SIGKILL);
  waitpid(victim, nullptr, 0);
}

TEST(Runtime, AForkedChildCanNeitherUseNorEndItsParentsRuntime) {
  const std::string job = unique_job();
  std::array<std::optional<Runtime>, 2> runtimes;
  on_threads(2, [&](int rank) { runtimes[rank].emplace(launch_of(job, rank, 2), Options()); });
  // AddressSanitizer's allocator must not be in use at the fork, so let the new threads settle.
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = fails(ErrorCode::kNotRunning, "forked", [&] { runtimes[0]->barrier(); });
    runtimes[0]->shutdown();
    runtimes[0].reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  on_threads(2, [&](int rank) { EXPECT_EQ(sum_over_ranks(*runtimes[rank], 3), 6); });
}

/// One thread's share of a rank's requests, submitted and awaited in an order of its own.
void submit_in_random_order(Runtime& runtime, int thread, int subset, Random random) {
  const int rank = runtime.placement().rank;
  std::vector<int> order(12);
  std::iota(order.begin(), order.end(), 0);
  const auto is_on_subset = [](int tensor) { return tensor % 3 == 0; };
  if (rank == 1) std::erase_if(order, is_on_subset);
  const auto length = [](int tensor) { return static_cast<size_t>(tensor * tensor * tensor) * 3; };
  for (int round = 0; round < 8; ++round) {
    std::map<int, Floats> values;
    std::map<int, Handle> operations;
    random.shuffle(order);
    for (const int tensor : order) {
      values[tensor] = Floats(length(tensor), static_cast<float>((tensor + round + thread) << (4 * rank)));
      operations[tensor] = runtime.submit(
          sum_of(values[tensor], cat(thread, ".", tensor), is_on_subset(tensor) ? subset : kGlobalSet));
      if (random.below(4) == 0) std::this_thread::yield();
    }
    random.shuffle(order);
    for (const int tensor : order) {
      EXPECT_TRUE(random.below(4) != 0 || eventually([&] { return runtime.poll(*operations[tensor]); }));
      runtime.wait(*operations[tensor]);
      const int sum = (tensor + round + thread) * (is_on_subset(tensor) ? 0x101 : 0x111);
      EXPECT_TRUE(values[tensor] == Floats(length(tensor), static_cast<float>(sum))) << tensor;
    }
  }
}

TEST(Runtime, TakesRequestsInAnyOrderFromAnyThread) {
  int seed = 0;
  for (const Options& options : {Options(), Options{.fusion_threshold = 0, .cache_capacity = 0},
                                 Options{.fusion_threshold = 5000, .cache_capacity = 7}}) {
    seed += 100;
    const auto run = [&](Runtime& runtime, int rank) {
      const int subset = runtime.add_process_set({0, 2});
      on_threads(3, [&](int thread) {
        submit_in_random_order(runtime, thread, subset, Random(seed + rank * 3 + thread));
      });
    };
    on_ranks(3, run, options);
  }
}

TEST(Runtime, GathersScattersAndBroadcastsRows) {
  on_ranks(2, [](Runtime& runtime, int rank) {
    Floats values = rank == 0 ? Floats{1, 2, 3} : Floats{10, 20, 30};
    const auto run = [&](Collective collective) {
      collective.inputs.push_back(view_of(values));
      return perform(runtime, std::move(collective));
    };
    EXPECT_EQ(result_of(*run({.kind = Kind::kAllgather})), Floats({1, 2, 3, 10, 20, 30}));
    EXPECT_EQ(result_of(*run({.kind = Kind::kReducescatter, .op = ReduceOp::kAverage})),
              (rank == 0 ? Floats{5.5, 11} : Floats{16.5}));
    EXPECT_EQ(result_of(*run({.kind = Kind::kAlltoall, .splits = Shape{rank, 2}})),
              (rank == 0 ? Floats{10} : Floats{1, 2, 20, 30}));
    run({.kind = Kind::kBroadcast, .root = 1});
    EXPECT_EQ(values, Floats({10, 20, 30}));
  });
}

TEST(Runtime, ReducesTensorsWhoseLayoutsDifferBetweenRanks) {
  on_ranks(2, [](Runtime& runtime, int rank) {
    Floats values{1, 2, 3, 4, 5, 6};
    Collective collective = sum_of(values);
    collective.inputs[0].shape = {2, 3};
    if (rank == 1) collective.inputs[0].strides = {1, 2};
    perform(runtime, collective);
    EXPECT_EQ(values, (rank == 0 ? Floats{2, 5, 8, 6, 9, 12} : Floats{2, 6, 5, 9, 8, 12}));
  });
}

TEST(Runtime, GoesOnAfterAMismatch) {
  on_ranks(3, [](Runtime& runtime, int rank) {
    Floats values(rank == 1 ? 5 : 4, 1);
    EXPECT_TRUE(fails(ErrorCode::kMismatch, "ranks 0, 2: [4]\n  rank 1:     [5]",
                      [&] { perform(runtime, sum_of(values, "w")); }));
    EXPECT_EQ(values[0], 1);
    EXPECT_EQ(sum_over_ranks(runtime, 1, "w"), 3);
  });
}

TEST(Runtime, RanksMustAgreeOnTheFusionThreshold) {
  const std::string job = unique_job();
  on_threads(2, [&](int rank) {
    EXPECT_TRUE(fails(ErrorCode::kMismatch, "disagree on HOROVOD_FUSION_THRESHOLD", [&] {
      const Runtime runtime(launch_of(job, rank, 2), {.fusion_threshold = static_cast<size_t>(rank)});
    }));
  });
}

TEST(Runtime, JoinedRanksAddTheIdentity) {
  on_ranks(3, [](Runtime& runtime, int rank) {
    for (int batch = 0; batch < rank; ++batch) {
      EXPECT_EQ(sum_over_ranks(runtime, 5), 5 * (2 - batch));
      Floats values{-3};
      Collective highest = sum_of(values);
      highest.op = ReduceOp::kMax;
      EXPECT_EQ(perform(runtime, highest)->absent, batch + 1);
      EXPECT_EQ(values[0], -3);
    }
    EXPECT_EQ(runtime.join(), 2);
    EXPECT_EQ(sum_over_ranks(runtime, 1), 3);
  });
}

TEST(Runtime, ADetachedRequestAddsTheIdentityAndSparesThoseFusedWithIt) {
  for (const int detached : {0, 1}) {
    on_ranks(2, [&](Runtime& runtime, int rank) {
      std::array values{Floats{3}, Floats{3}};
      std::array<Handle, 2> operations;
      // Rank 1 announces both last and in one message, which fuses them.
      if (rank == 1) runtime.barrier();
      for (const int i : {0, 1}) {
        Collective product = sum_of(values[i]);
        product.op = ReduceOp::kProduct;
        product.prescale = 2;
        operations[i] = runtime.submit(std::move(product), Schedule::kOnWait);
      }
      if (rank == 0) runtime.detach(*operations[detached]);
      if (rank == 0) runtime.barrier();
      for (const Handle& operation : operations) runtime.wait(*operation);
      EXPECT_EQ(values[detached][0], rank == 0 ? 3 : 6);
      EXPECT_EQ(values[1 - detached][0], 36);
    });
  }
}

TEST(Runtime, ShutdownFailsWhatIsPendingAndSparesOtherSets) {
  on_ranks(3, [](Runtime& runtime, int rank) {
    const int pair = runtime.add_process_set({0, 1});
    Floats values{1};
    const Handle operation = runtime.submit(sum_of(values, cat("only.", rank)));
    runtime.barrier();
    if (rank == 2) {
      runtime.shutdown();
      runtime.shutdown();
      EXPECT_TRUE(fails(ErrorCode::kNotRunning, "'only.2'", [&] { runtime.wait(*operation); }));
      EXPECT_TRUE(fails(ErrorCode::kNotRunning, "shut down", [&] { runtime.barrier(); }));
    } else {
      EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 2 has left", [&] { runtime.wait(*operation); }));
      EXPECT_EQ(sum_over_ranks(runtime, 1, "", pair), 2);
    }
  });
}

TEST(Runtime, ShutdownEndsAnotherThreadsWait) {
  std::latch ended(2);
  on_ranks(2, [&](Runtime& runtime, int rank) {
    if (rank == 0) {
      std::once_flag once;
      std::jthread closer;
      const Check close_soon = [&] {
        std::call_once(once, [&] { closer = std::jthread([&] { runtime.shutdown(); }); });
      };
      EXPECT_TRUE(
          fails(ErrorCode::kNotRunning, "shut down", [&] { runtime.barrier(kGlobalSet, close_soon); }));
    }
    ended.arrive_and_wait();
  });
}

TEST(Runtime, AnInterruptedWaitCanBeTakenUpAgain) {
  on_ranks(2, [](Runtime& runtime, int rank) {
    if (rank == 1) runtime.barrier();
    Floats values{1};
    const Handle operation = runtime.submit(sum_of(values, "a"));
    if (rank == 0) {
      EXPECT_THROW(runtime.wait(*operation, interrupt), Interrupted);
      EXPECT_FALSE(runtime.poll(*operation));
      runtime.barrier();
    }
    runtime.wait(*operation);
    EXPECT_EQ(values[0], 2);
    EXPECT_EQ(sum_over_ranks(runtime, 2, "a"), 4);
  });
}

TEST(Runtime, RemovingASetFailsItsPendingRequests) {
  on_ranks(3, [](Runtime& runtime, int rank) {
    const int pair = runtime.add_process_set({1, 2});
    Floats values{1};
    const Handle operation = rank == 1 ? runtime.submit(sum_of(values, "a", pair)) : nullptr;
    runtime.remove_process_set(pair);
    EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, "has been removed",
                      [&] { operation ? runtime.wait(*operation) : runtime.barrier(pair); }));
    const int again = runtime.add_process_set({1, 2});
    if (rank == 0) return;
    EXPECT_EQ(sum_over_ranks(runtime, 1, "a", again), 2);
  });
}

TEST(Runtime, AnnouncesMoreThanTheLogHoldsWhileTheOtherRankSleeps) {
  std::latch announced(2);
  on_ranks(2, [&](Runtime& runtime, int rank) {
    const int alone = runtime.add_process_set({0});
    for (int i = 0; rank == 0 && i < 64; ++i) {
      EXPECT_EQ(sum_over_ranks(runtime, 7, cat(i, std::string(16'000, 'n')), alone), 7);
    }
    announced.arrive_and_wait();
    EXPECT_EQ(sum_over_ranks(runtime, 1), 2);
  });
}

TEST(Runtime, StartsAgainUnderTheSameNameAndLeavesNoFileOpen) {
  const auto open_files = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto before = open_files();
  const std::string job = unique_job();
  on_threads(2, [&](int rank) {
    for (int life = 0; life < 25; ++life) {
      Runtime runtime(launch_of(job, rank, 2), {});
      EXPECT_EQ(sum_over_ranks(runtime, static_cast<float>(life)), 2 * life);
    }
  });
  EXPECT_EQ(open_files(), before);
}

}  // namespace
}  // namespace hvd::test
