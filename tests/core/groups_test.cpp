// Groups, messages, time limits and callbacks, on whole runtimes.

#include <gmock/gmock.h>

#include <future>
#include <numeric>

#include "tests/support/errors.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

using namespace core;
using namespace std::chrono_literals;
using testing::ElementsAre;

Floats counting(size_t count, int first) {
  Floats values(count);
  std::iota(values.begin(), values.end(), static_cast<float>(first));
  return values;
}

Tensor slice_of(Floats& values, int first, int count) {
  return {.data = reinterpret_cast<std::byte*>(&values[first]), .shape = {count}};
}

Collective message_of(Kind kind, Floats& values, int peer, int tag = 0) {
  return {.kind = kind, .inputs = {view_of(values)}, .root = peer, .tag = tag};
}

TEST(Groups, PartsFollowTheGroupsOrderAndMayLieInTheirInputs) {
  on_ranks(3, [](Runtime& runtime, int rank) {
    const int set = runtime.add_group("rotated", {2, 0, 1}, {});
    const int place = (rank + 1) % 3;
    const auto flat = [&](Kind kind, std::vector<Tensor> inputs, std::vector<Tensor> outputs) {
      perform(runtime, {.kind = kind,
                        .inputs = std::move(inputs),
                        .outputs = std::move(outputs),
                        .set = set,
                        .root = 2,
                        .flat = true});
    };
    Floats values = counting(3, 10 * place);
    flat(Kind::kAlltoall, {view_of(values)}, {view_of(values)});
    EXPECT_THAT(values, ElementsAre(place, 10 + place, 20 + place));
    flat(Kind::kAllgather, {slice_of(values, place, 1)}, {view_of(values)});
    EXPECT_THAT(values, ElementsAre(0, 11, 22));
    flat(Kind::kReducescatter, {view_of(values)}, {slice_of(values, 0, 1)});
    EXPECT_EQ(values[0], 33 * place);

    // The ranks' parts have 1, 2 and 3 elements.
    Floats own = counting(place + 1, 10 * place);
    Floats whole(6);
    std::vector<Tensor> parts;
    if (place == 0) parts = {slice_of(whole, 5, 1), slice_of(whole, 3, 2), slice_of(whole, 0, 3)};
    flat(Kind::kGather, {view_of(own)}, parts);
    EXPECT_EQ(whole, place == 0 ? Floats({20, 21, 22, 10, 11, 0}) : Floats(6));
    Floats returned(place + 1, -1);
    flat(Kind::kScatter, parts, {view_of(returned)});
    EXPECT_EQ(returned, own);

    perform(runtime,
            {.kind = Kind::kAllgather, .inputs = {view_of(own)}, .outputs = {view_of(whole)}, .set = set});
    EXPECT_THAT(whole, ElementsAre(0, 10, 11, 20, 21, 22));
    runtime.remove_group(set);
    EXPECT_TRUE(fails(ErrorCode::kInvalidArgument, "has been removed", [&] { runtime.members(set); }));
  });
}

TEST(Groups, AMemberThatLeavesFailsOnlyTheCallsThatNeedIt) {
  on_ranks(3, [](Runtime& runtime, int rank) {
    const int set = runtime.add_group("short-lived", {0, 1, 2}, {});
    if (rank == 2) runtime.remove_group(set);
    if (rank != 2) {
      Floats values{static_cast<float>(rank)};
      EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 2 has destroyed this group",
                        [&] { sum_over_ranks(runtime, 1, "", set); }));
      Collective message = message_of(rank == 1 ? Kind::kSend : Kind::kReceive, values, 1 - rank);
      message.set = set;
      perform(runtime, message);
      EXPECT_EQ(values[0], 1);
    }
    EXPECT_EQ(sum_over_ranks(runtime, 1), 3);
  });
}

TEST(Groups, AnOutputThatDoesNotFitFailsOnlyItsOwnRank) {
  on_ranks(2, [](Runtime& runtime, int rank) {
    Floats own{static_cast<float>(rank)};
    Floats whole(2 + rank, -1);
    const auto error = error_of([&] {
      perform(runtime, {.kind = Kind::kAllgather, .inputs = {view_of(own)}, .outputs = {view_of(whole)}});
    });
    EXPECT_EQ(bool{is_error(error, ErrorCode::kInvalidArgument, "has 2 rows, but its output has 3")},
              rank == 1);
    EXPECT_EQ(whole, rank == 0 ? Floats({0, 1}) : Floats(3, -1));
    EXPECT_EQ(sum_over_ranks(runtime, 1), 2);
  });
}

TEST(Groups, ATimeLimitEndsTheGroupOnAllMembersAndNothingElse) {
  on_ranks(2, [](Runtime& runtime, int rank) {
    const int set = runtime.add_group("impatient", {0, 1}, 60s);
    Floats values{1};
    Collective collective = sum_of(values, "", set);
    collective.time_limit = 100ms;
    if (rank == 1) runtime.barrier();
    EXPECT_TRUE(
        fails(ErrorCode::kTimeout, "after 0.1 s, waiting for rank 1", [&] { perform(runtime, collective); }));
    if (rank == 0) runtime.barrier();
    EXPECT_EQ(sum_over_ranks(runtime, 1), 2);
    if (rank == 0) {
      EXPECT_TRUE(fails(ErrorCode::kTimeout, "waiting for rank 1", [&] {
        runtime.add_group("alone", {0, 1}, 100ms);
      }));
    }
    runtime.barrier();
  });
}

TEST(Messages, AWaitThatTimesOutLeavesTheReceivePosted) {
  on_ranks(2, [](Runtime& runtime, int rank) {
    Floats values{static_cast<float>(rank)};
    if (rank == 1) {
      runtime.barrier();
      perform(runtime, message_of(Kind::kSend, values, 0));
      return;
    }
    const Handle receive = runtime.submit(message_of(Kind::kReceive, values, kAnySource));
    EXPECT_TRUE(fails(ErrorCode::kTimeout, "recv from any rank: Timed out",
                      [&] { runtime.wait_for(*receive, 1ms); }));
    runtime.barrier();
    runtime.wait_for(*receive, 30s);
    EXPECT_EQ(receive->value, 1);
    EXPECT_EQ(values[0], 1);
  });
}

TEST(Messages, BatchesBetweenAllRanksCompleteThoughNobodyWaits) {
  for (const int size : {1, 3}) {
    on_ranks(size, [size](Runtime& runtime, int rank) {
      constexpr size_t kLength = 70'000;
      std::vector<Floats> sent(size, counting(kLength, rank));
      std::vector<Floats> received(size, Floats(kLength));
      std::vector<std::future<void>> done;
      const auto start = [&](Collective collective) {
        const auto promise = std::make_shared<std::promise<void>>();
        done.push_back(promise->get_future());
        runtime.on_completion(*runtime.submit(std::move(collective), Schedule::kSoon),
                              [promise] { promise->set_value(); });
      };
      for (int peer = 0; peer < size; ++peer) start(message_of(Kind::kSend, sent[peer], peer));
      for (int peer = 0; peer < size; ++peer) start(message_of(Kind::kReceive, received[peer], peer));
      for (const auto& future : done) ASSERT_EQ(future.wait_for(30s), std::future_status::ready);
      for (int peer = 0; peer < size; ++peer) EXPECT_TRUE(received[peer] == counting(kLength, peer));
    });
  }
}

TEST(Messages, GoOnBetweenTheRanksThatAreLeft) {
  on_ranks(3, [](Runtime& runtime, int rank) {
    if (rank == 2) return;
    Floats values{static_cast<float>(rank)};
    EXPECT_TRUE(fails(ErrorCode::kPeerLost, "rank 2 has left",
                      [&] { perform(runtime, message_of(Kind::kReceive, values, 2)); }));
    perform(runtime,
            rank == 1 ? message_of(Kind::kSend, values, 0) : message_of(Kind::kReceive, values, kAnySource));
    EXPECT_EQ(values[0], 1);
    if (rank == 1) return;
    EXPECT_TRUE(fails(ErrorCode::kPeerLost, "has left",
                      [&] { perform(runtime, message_of(Kind::kReceive, values, kAnySource)); }));
  });
}

TEST(Messages, ACallbackAlsoRunsWhenShutdownFailsItsOperation) {
  on_ranks(1, [](Runtime& runtime, int /*rank*/) {
    Floats values{0};
    const Handle receive = runtime.submit(message_of(Kind::kReceive, values, 0));
    int calls = 0;
    runtime.on_completion(*receive, [&] { ++calls; });
    EXPECT_EQ(calls, 0);
    runtime.shutdown();
    EXPECT_EQ(calls, 1);
    EXPECT_TRUE(is_error(receive->error, ErrorCode::kNotRunning, "recv from rank 0"));
  });
}

}  // namespace
}  // namespace hvd::test
