#include <array>
#include <atomic>
#include <cmath>

#include "job.h"

namespace hvd::test {
namespace {

using namespace std::chrono_literals;

using Messages = OnThreeRanks;

TEST_F(Messages, ARingOfLargeSendsDoesNotDeadlock) {
  const int previous = (rank + 2) % 3;
  const std::vector<int> own(300'000, rank);
  std::vector<int> received(own.size());
  auto sent = runtime.send_async(own, (rank + 1) % 3);
  EXPECT_EQ(runtime.recv(received, previous), previous);
  sent.wait();
  EXPECT_EQ(received, std::vector(own.size(), previous));
}

TEST_F(Messages, TagsMatchInAnyOrderAndOneTagInOrder) {
  std::array values = {10, 20, 30};
  const auto one = [&](size_t index) { return std::span(values).subspan(index, 1); };
  if (rank == 0) {
    Pending<> sends[] = {runtime.send_async(one(0), 2, {.tag = 5}), runtime.send_async(one(1), 2, {.tag = 5}),
                         runtime.send_async(one(2), 2)};
    for (Pending<>& sent : sends) sent.wait();
  } else if (rank == 2) {
    runtime.recv(one(0), 0);
    runtime.recv(one(1), 0, {.tag = 5});
    EXPECT_EQ(runtime.recv_async(one(2), 0, {.tag = 5}).wait(), 0);
    EXPECT_THAT(values, ElementsAre(30, 10, 20));
  }
}

TEST_F(Messages, AReceiveFromAnySourceTellsTheSender) {
  if (rank != 1) return runtime.send(rank + 0.5, 1);
  std::array<double, 3> by_sender{};
  for (int turn = 0; turn < 2; ++turn) {
    double number = 0;
    const int sender = runtime.recv(number);
    by_sender.at(sender) = number;
  }
  EXPECT_THAT(by_sender, ElementsAre(0.5, 0, 2.5));
}

TEST_F(Messages, WhatCannotBeDeliveredIsAnError) {
  std::vector<float> data(rank + 1);
  EXPECT_THROW(runtime.send(data, 3), InvalidArgumentError);
  EXPECT_THROW(runtime.send(data, kAnySource), InvalidArgumentError);
  EXPECT_THROW(runtime.recv(data, -2), InvalidArgumentError);
  EXPECT_THAT(message_of<InvalidArgumentError>([&] { runtime.recv(data, kAnySource, {.tag = -1}); }),
              HasSubstr("tag"));
  if (rank == 2) return;
  const auto transfer = [&] { rank == 0 ? runtime.send(data, 1) : void(runtime.recv(data, 0)); };
  EXPECT_THAT(message_of<MismatchError>(transfer), AllOf(HasSubstr("[1]"), HasSubstr("[2]")));
}

using Groups = OnThreeRanks;

TEST_F(Groups, AreMadeByTheirMembersAlone) {
  if (rank == 1) {
    EXPECT_THROW(runtime.add_group("ends", {0, 2}), InvalidArgumentError);
    return;
  }
  const ProcessSet ends = runtime.add_group("ends", {2, 0}, 1min);
  const ProcessSet twin = runtime.add_group("twin", {0, 2});
  EXPECT_EQ(ends.rank(), 1 - rank / 2);
  EXPECT_THAT(runtime.allgather(rank, {.process_set = ends}).to_vector<int>(), ElementsAre(2, 0));
  runtime.barrier(twin);

  int number = rank;
  if (rank == 2) runtime.send(number, 0, {.process_set = twin});
  if (rank == 0) {
    EXPECT_EQ(runtime.recv(number, kAnySource, {.process_set = twin}), 2);
  }
  EXPECT_EQ(number, 2);

  EXPECT_THAT(message_of<InvalidArgumentError>([&] { runtime.remove_process_set(ends); }),
              HasSubstr("remove_group"));
  runtime.remove_group(ends);
  EXPECT_THROW(runtime.barrier(ends), InvalidArgumentError);
  EXPECT_EQ(runtime.allreduce(rank, {.process_set = twin}), 1);
  runtime.remove_group(twin);
}

TEST_F(Groups, BadArgumentsAreRefused) {
  const auto refusal = [&](const std::vector<int>& ranks, Seconds limit) {
    return message_of<InvalidArgumentError>([&] { runtime.add_group("bad", ranks, limit); });
  };
  EXPECT_THAT(refusal({rank, rank}, 1s), HasSubstr("each once"));
  EXPECT_THAT(refusal({rank, 3}, 1s), HasSubstr("from 0 to 2"));
  EXPECT_THAT(refusal({rank}, -1s), HasSubstr("time limit is -1"));
}

/// The check would end the job as soon as the ranks that do not wait for the limit wait for anything else.
Options without_deadlock_check() { return {.check_deadlock = false}; }

TEST(TimeLimits, AGroupsLimitEndsOnlyThatGroup) {
  Runtime runtime(without_deadlock_check());
  runtime.barrier();
  if (runtime.rank() == 0) {
    EXPECT_THAT(message_of<TimeoutError>([&] {
                  runtime.add_group("alone", {0, 2}, 20ms);
                }),
                HasSubstr("rank 2"));
  }
  runtime.barrier();
  const ProcessSet all = runtime.add_group("all", {0, 1, 2}, 1s);
  if (runtime.rank() == 1) {
    EXPECT_THAT(
        message_of<TimeoutError>([&] { static_cast<void>(runtime.allreduce(1, {.process_set = all})); }),
        HasSubstr("Timed out after 1 s"));
  }
  runtime.barrier();
  EXPECT_THROW(runtime.barrier(all), Error);
  EXPECT_EQ(runtime.allreduce(1, {.op = Op::kSum}), 3);
}

TEST(TimeLimits, AWaitThatTimesOutCanBeRepeated) {
  Runtime runtime(without_deadlock_check());
  std::array value = {1};
  if (runtime.rank() != 0) runtime.barrier();
  auto sum = runtime.allreduce_async(value, {.op = Op::kSum, .name = "late"});
  if (runtime.rank() == 0) {
    for (const Seconds limit : {-1ms, 0ms, 10ms}) EXPECT_THROW(sum.wait_for(limit), TimeoutError);
    EXPECT_THROW(sum.wait_for(Seconds(NAN)), InvalidArgumentError);
    runtime.barrier();
  }
  sum.wait_for(Seconds::max());
  EXPECT_EQ(value[0], 3);
  EXPECT_THROW(sum.wait_for(1s), InvalidArgumentError);
}

TEST(TimeLimits, AHandleThatIsDroppedAfterItsTimeoutLeavesTheJob) {
  Runtime runtime(without_deadlock_check());
  std::array value = {1};
  if (runtime.rank() == 0) {
    EXPECT_THROW(runtime.recv_async(value, 1).wait_for(10ms), TimeoutError);
    EXPECT_THROW(runtime.barrier(), NotRunningError);
  } else {
    EXPECT_THROW(runtime.barrier(), PeerLostError);
  }
}

using Callbacks = OnThreeRanks;

TEST_F(Callbacks, RunOnceWithoutAWaitAndSeeTheResult) {
  std::array value = {1};
  std::atomic<int> seen = 0;
  if (rank != 0) runtime.barrier();
  auto sum = runtime.allreduce_async(value, {.op = Op::kSum, .name = "watched"});
  sum.on_completion([] { throw std::runtime_error("a callback that throws does no harm"); });
  sum.on_completion([&] {
    seen += value[0];
    seen.notify_one();
  });
  if (rank == 0) {
    EXPECT_EQ(seen, 0);
    runtime.barrier();
  }
  seen.wait(0);
  sum.on_completion([&] { seen += 10; });
  EXPECT_EQ(seen, 13);
  EXPECT_THROW(sum.on_completion({}), InvalidArgumentError);
  sum.wait();
}

TEST_F(Callbacks, HaveRunWhenAWaitReportsAFailure) {
  std::vector<int> values(rank + 1);
  bool has_run = false;
  auto mismatched = runtime.allreduce_async(values);
  mismatched.on_completion([&] { has_run = true; });
  EXPECT_THROW(mismatched.wait(), MismatchError);
  EXPECT_TRUE(has_run);
}

}  // namespace
}  // namespace hvd::test
