#include <array>
#include <thread>

#include "job.h"

namespace hvd::test {
namespace {

using Collectives = OnThreeRanks;

static_assert(std::is_convertible_v<std::vector<float>&, TensorView>);
static_assert(std::is_convertible_v<std::span<const int>, ConstTensorView>);
static_assert(!std::is_convertible_v<std::span<const int>, TensorView>);
static_assert(!std::is_convertible_v<std::vector<float>, ConstTensorView>, "it would dangle");
static_assert(dtype_of<long long>() == DType::kInt64 && dtype_of<const uint16_t>() == DType::kUInt16);
static_assert(dtype_of<int8_t>() == DType::kInt8 && dtype_of<std::byte>() == DType::kUInt8);

TEST_F(Collectives, AllreduceAppliesEachOp) {
  const auto reduced = [&](const ReduceOptions& options) {
    std::vector<double> values = {rank + 1.0, -2.0 * rank};
    runtime.allreduce(values, options);
    return values;
  };
  EXPECT_THAT(reduced({}), ElementsAre(2, -2));
  EXPECT_THAT(reduced({.op = Op::kSum}), ElementsAre(6, -6));
  EXPECT_THAT(reduced({.op = Op::kMin}), ElementsAre(1, -4));
  EXPECT_THAT(reduced({.op = Op::kMax}), ElementsAre(3, 0));
  EXPECT_THAT(reduced({.op = Op::kProduct}), ElementsAre(6, 0));
  EXPECT_THAT(reduced({.op = Op::kSum, .prescale = 2, .postscale = 5}), ElementsAre(60, -60));
}

TEST_F(Collectives, NumbersNeedNoView) {
  double loss = rank;
  runtime.allreduce(loss);
  EXPECT_EQ(loss, 1);
  EXPECT_EQ(runtime.allreduce(rank, {.op = Op::kSum}), 3);
  EXPECT_EQ(runtime.allreduce(INT64_MAX - rank), INT64_MAX - 1);
  EXPECT_EQ(runtime.broadcast(rank + 0.5F, 2), 2.5F);
  EXPECT_THAT(runtime.allgather(rank).to_vector<int>(), ElementsAre(0, 1, 2));
  EXPECT_TRUE(runtime.any_rank(rank == 2));
  EXPECT_FALSE(runtime.any_rank(false, {.name = "bad"}));
}

TEST_F(Collectives, MemoryThatOverlapsIsReducedOnce) {
  constexpr size_t kCount = 300'000;
  std::vector<float> block(kCount + 1, 1);
  const std::span front = std::span(block).first(kCount);
  const std::span back = std::span(block).last(kCount);
  runtime.grouped_allreduce({front, back, block}, {.op = Op::kSum});
  EXPECT_EQ(std::ranges::count(block, 3), kCount + 1);

  runtime.allreduce(front, back, {.op = Op::kSum});
  EXPECT_EQ(std::ranges::count(back, 9), kCount);

  auto first = runtime.allreduce_async(back, {.op = Op::kSum});
  runtime.allreduce_async(back.last(kCount / 2), {.op = Op::kSum}).wait();
  first.wait();
  EXPECT_EQ(std::ranges::count(back, 27), kCount);
}

TEST_F(Collectives, AdasumIsRefusedWhereRanksWouldCountUnequally) {
  std::vector<float> values = {1};
  const ProcessSet pair = runtime.add_process_set({0, 1});
  const auto refusal = [&](const ReduceOptions& options) {
    return message_of<UnsupportedError>([&] { runtime.allreduce(values, options); });
  };
  EXPECT_THAT(refusal({.op = Op::kAdasum}), HasSubstr("non-power of 2 ranks"));
  EXPECT_THAT(refusal({.op = Op::kAdasum, .process_set = pair}), HasSubstr("non-global process sets"));
  runtime.remove_process_set(pair);
}

TEST_F(Collectives, EachElementTypeIsReducedAsItself) {
  const auto expect_sum = [&]<class T>(T own, T sum) {
    runtime.allreduce(TensorView(&own, {}), {.op = Op::kSum});
    EXPECT_EQ(own, sum);
  };
  expect_sum(rank == 1, true);
  expect_sum(int8_t{-40}, int8_t{-120});
  expect_sum(uint16_t{20'000}, uint16_t{60'000});
  expect_sum(-rank, -3);
  expect_sum(uint64_t{1} << 62, uint64_t{3} << 62);
  expect_sum(0.25F, 0.75F);
  expect_sum(std::complex<float>(1, rank), std::complex<float>(3, 3));
  expect_sum(std::complex<double>(rank, -1), std::complex<double>(3, -3));

  uint16_t half = 0x3c00;  // 1
  runtime.allreduce(TensorView(&half, DType::kFloat16, {1}), {.op = Op::kSum});
  EXPECT_EQ(half, 0x4200);
}

TEST_F(Collectives, AllreduceIntoAnotherBufferKeepsTheInput) {
  const std::vector<float> input(1 << 20, static_cast<float>(rank));
  std::vector<float> output(input.size());
  runtime.allreduce(input, output);
  EXPECT_EQ(output, std::vector<float>(input.size(), 1));
  runtime.allreduce_async(input, output, {.op = Op::kSum}).wait();
  EXPECT_EQ(output, std::vector<float>(input.size(), 3));
  EXPECT_EQ(input.back(), rank);
}

TEST_F(Collectives, StridesChooseTheElements) {
  std::array matrix = {rank, 10, rank + 1, 20};
  runtime.allreduce(TensorView(matrix.data(), {2}, {2}), {.op = Op::kSum});
  EXPECT_THAT(matrix, ElementsAre(3, 10, 6, 20));

  const Tensor backwards = runtime.allgather(ConstTensorView(&matrix[3], {1, 4}, {4, -1}));
  EXPECT_THAT(backwards.shape(), ElementsAre(3, 4));
  EXPECT_THAT(backwards.span<int>().last(4), ElementsAre(20, 6, 10, 3));
}

TEST_F(Collectives, BroadcastGivesTheRootsData) {
  int values[] = {rank, rank * 10};
  runtime.broadcast(values, 2);
  EXPECT_THAT(values, ElementsAre(2, 20));
  values[0] = rank;
  runtime.broadcast_async(values, 1).wait();
  EXPECT_THAT(values, ElementsAre(1, 20));
}

TEST_F(Collectives, AllgatherJoinsUnevenRows) {
  const std::vector<int> own(rank, rank);
  EXPECT_THAT(runtime.allgather(own).to_vector<int>(), ElementsAre(1, 2, 2));
  EXPECT_THAT(runtime.allgather_async(own).wait().to_vector<int>(), ElementsAre(1, 2, 2));
}

TEST_F(Collectives, AlltoallSendsEachRankItsRows) {
  const std::array own = {rank * 10, rank * 10 + 1, rank * 10 + 2};
  EXPECT_THAT(runtime.alltoall(own).tensor.to_vector<int>(), ElementsAre(rank, 10 + rank, 20 + rank));

  const auto [rows, splits] = runtime.alltoall_async(own, {0, 1, 2}).wait();
  const std::vector<int> expected[] = {{}, {0, 10, 20}, {1, 2, 11, 12, 21, 22}};
  EXPECT_EQ(rows.to_vector<int>(), expected[rank]);
  EXPECT_THAT(splits, ElementsAre(rank, rank, rank));
}

TEST_F(Collectives, ReducescatterGivesTheFirstRanksMore) {
  const std::array own = {rank, 10, 20, 30};
  const std::vector<int> sums[] = {{3, 30}, {60}, {90}};
  EXPECT_EQ(runtime.reducescatter(own, {.op = Op::kSum}).to_vector<int>(), sums[rank]);
  EXPECT_EQ(runtime.reducescatter_async(own, {.op = Op::kSum}).wait().to_vector<int>(), sums[rank]);
}

TEST_F(Collectives, BitwiseOpsAreForIntegers) {
  const int bits = 8 | (3 << rank);
  EXPECT_EQ(runtime.allreduce(bits, {.op = Op::kBitAnd}), 8);
  EXPECT_EQ(runtime.allreduce(bits, {.op = Op::kBitOr}), 15);
  EXPECT_EQ(runtime.reduce(bits, 1, {.op = Op::kBitXor}), rank == 1 ? 9 : bits);
  EXPECT_THAT(message_of<InvalidArgumentError>(
                  [&] { static_cast<void>(runtime.allreduce(1.0, {.op = Op::kBitOr})); }),
              HasSubstr("float64"));
}

TEST_F(Collectives, ReduceWritesOnlyOnTheRoot) {
  std::array value = {rank + 1};
  runtime.reduce(value, 1, {.op = Op::kSum});
  EXPECT_EQ(value[0], rank == 1 ? 6 : rank + 1);
  runtime.reduce_async(value, 0, {.op = Op::kMax}).wait();
  EXPECT_EQ(value[0], rank == 2 ? 3 : 6);

  std::vector<int> output(rank == 2 ? 1 : 0);
  runtime.reduce(value, 2, output);
  EXPECT_THAT(output, Each(5));
  runtime.reduce_async(value, 2, output, {.op = Op::kSum}).wait();
  EXPECT_THAT(output, Each(15));
  EXPECT_EQ(value[0], rank == 2 ? 3 : 6);
}

TEST_F(Collectives, GatherAndScatterTakeUnevenRows) {
  const std::vector<int> own(rank, rank);
  const std::vector<int> all = rank == 1 ? std::vector{1, 2, 2} : std::vector<int>();
  EXPECT_EQ(runtime.gather(own, 1).to_vector<int>(), all);
  EXPECT_EQ(runtime.gather_async(own, 1).wait().to_vector<int>(), all);
  EXPECT_EQ(runtime.gather(rank, 0).size(), rank == 0 ? 3 : 0);

  const std::vector<int64_t> splits = rank == 1 ? std::vector<int64_t>{0, 1, 2} : std::vector<int64_t>();
  EXPECT_EQ(runtime.scatter(all, 1, splits).to_vector<int>(), own);
  EXPECT_EQ(runtime.scatter(all, 1, {0, 1, 2}).to_vector<int>(), own);
  EXPECT_THAT(runtime.scatter_async(all, 1).wait().to_vector<int>(), ElementsAre(rank == 0 ? 1 : 2));
}

TEST_F(Collectives, EachWritesIntoAnOutput) {
  const std::array own = {rank, 10 + rank, 20 + rank};
  const auto first = std::span(own).first(1);
  // Both forms must give `expected`, in every other element of a buffer.
  const auto expect = [](const std::vector<int>& expected, const auto& blocking, const auto& start) {
    std::vector<int> spaced;
    for (const int value : expected) spaced.insert(spaced.end(), {value, -1});
    for (const bool waits_later : {false, true}) {
      std::vector<int> buffer(spaced.size(), -1);
      const TensorView output(buffer.data(), {std::ssize(expected)}, {2});
      waits_later ? void(start(output).wait()) : void(blocking(output));
      EXPECT_EQ(buffer, spaced);
    }
  };
#define EXPECT_OUTPUT(expected, collective, ...)                                        \
  expect(                                                                               \
      expected, [&](const TensorView& out) { return runtime.collective(__VA_ARGS__); }, \
      [&](const TensorView& out) { return runtime.collective##_async(__VA_ARGS__); })
  using Ints = std::vector<int>;
  EXPECT_OUTPUT(Ints({2, 12, 22}), broadcast, own, 2, out);
  EXPECT_OUTPUT(Ints({0, 1, 2}), allgather, first, out);
  EXPECT_OUTPUT(rank == 1 ? Ints({0, 1, 2}) : Ints(), gather, first, 1, out);
  EXPECT_OUTPUT(Ints({10 * rank + 2}), scatter, own, 2, {}, out);
  EXPECT_OUTPUT(Ints({10 * rank, 10 * rank + 1, 10 * rank + 2}), alltoall, own, {}, out);
  EXPECT_OUTPUT(Ints({10 * rank + 1}), reducescatter, own, out);
  EXPECT_OUTPUT(Ints({1, 11, 21}), grouped_allreduce, {own}, {out});
  EXPECT_OUTPUT(Ints({0, 1, 2}), grouped_allgather, {first}, {out});
  EXPECT_OUTPUT(Ints({10 * rank + 1}), grouped_reducescatter, {own}, {out});
#undef EXPECT_OUTPUT

  std::vector<int> rows(3 * rank);
  EXPECT_THAT(runtime.alltoall(own, {0, 1, 2}, rows), Each(rank));
  EXPECT_EQ(runtime.grouped_allgather({first}, {})[0].size(), 3) << "{} must still mean the options";
  EXPECT_THROW(runtime.grouped_allgather({first, first}, {rows}), InvalidArgumentError);
}

TEST_F(Collectives, AnInputMayLieInItsOutput) {
  std::array all = {-1, -1, -1};
  const std::span own = std::span(all).subspan(rank, 1);
  own[0] = rank;
  runtime.allgather(own, all);
  EXPECT_THAT(all, ElementsAre(0, 1, 2));
  runtime.alltoall(all, {}, all);
  EXPECT_THAT(all, Each(rank));
  runtime.reducescatter(all, own, {.op = Op::kSum});
  EXPECT_EQ(own[0], 3);
}

TEST_F(Collectives, AnOutputThatDoesNotFitFailsOnItsRankAlone) {
  const std::array own = {rank};
  std::vector<int> output(rank == 1 ? 2 : 3, -1);
  if (rank == 1) {
    EXPECT_THAT(message_of<InvalidArgumentError>([&] { runtime.allgather(own, output); }),
                HasSubstr("has 3 rows"));
    EXPECT_THAT(output, Each(-1));
  } else {
    runtime.allgather(own, output);
    EXPECT_THAT(output, ElementsAre(0, 1, 2));
  }
}

TEST_F(Collectives, AGroupMayMixDtypes) {
  std::array whole = {rank, rank, rank};
  std::vector<double> real(3, rank * 2);
  for (const auto& all :
       {runtime.grouped_allgather({whole, real}), runtime.grouped_allgather_async({whole, real}).wait()}) {
    EXPECT_EQ(all[0].span<int>()[8], 2);
    EXPECT_EQ(all[1].span<double>()[8], 4);
  }
  for (const auto& own : {runtime.grouped_reducescatter({whole, real}),
                          runtime.grouped_reducescatter_async({whole, real}).wait()}) {
    EXPECT_THAT(own[0].to_vector<int>(), ElementsAre(1));
    EXPECT_THAT(own[1].to_vector<double>(), ElementsAre(2));
  }
  runtime.grouped_allreduce({whole, real});
  runtime.grouped_allreduce_async({whole, real}, {.op = Op::kSum}).wait();
  EXPECT_THAT(whole, Each(3));
  EXPECT_THAT(real, Each(6));
}

TEST_F(Collectives, NamedCallsMatchInAnyOrder) {
  std::array values = {1, 10, 100};
  std::vector<Pending<>> handles;
  for (const int turn : {0, 1, 2}) {
    const int index = (turn + rank) % 3;
    handles.push_back(runtime.allreduce_async(std::span(&values[index], 1),
                                              {.op = Op::kSum, .name = std::to_string(index)}));
  }
  for (Pending<>& handle : handles) handle.wait();
  EXPECT_THAT(values, ElementsAre(3, 30, 300));
}

TEST_F(Collectives, AnyThreadMayCall) {
  std::array values = {rank, rank * 10};
  const auto reduce = [&](int index) {
    runtime.allreduce(std::span(&values[index], 1), {.name = std::to_string(index)});
  };
  std::thread first(reduce, 0);
  std::thread(reduce, 1).join();
  first.join();
  EXPECT_THAT(values, ElementsAre(1, 10));
}

TEST_F(Collectives, PollTurnsTrueWithoutAWait) {
  std::array value = {rank};
  std::optional<Pending<>> handle;
  const auto start = [&] { handle = runtime.allreduce_async(value, {.op = Op::kSum}); };
  if (rank == 0) {
    start();
    EXPECT_FALSE(handle->poll());
  }
  runtime.barrier();
  if (rank != 0) start();
  while (!handle->poll()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_EQ(value[0], 3);
  handle->wait();
  EXPECT_THAT(message_of<InvalidArgumentError>([&] { handle->wait(); }), HasSubstr("already"));
}

TEST_F(Collectives, ADroppedHandleStillContributes) {
  std::array value = {rank + 1};
  static_cast<void>(runtime.allreduce_async(value, {.op = Op::kSum, .name = "dropped"}));
  EXPECT_EQ(value[0], 6);
  runtime.allreduce(value, {.op = Op::kSum, .name = "dropped"});
  EXPECT_EQ(value[0], 18);
}

TEST_F(Collectives, AProcessSetLeavesTheOthersOut) {
  const ProcessSet ends = runtime.add_process_set({2, 0});
  EXPECT_THAT(ends.ranks(), ElementsAre(0, 2));
  EXPECT_EQ(ends.included(), rank != 1);
  std::array value = {rank + 1};
  const auto reduce = [&] { runtime.allreduce(value, {.op = Op::kSum, .process_set = ends}); };
  if (ends.included()) {
    reduce();
    runtime.barrier(ends);
    EXPECT_EQ(value[0], 4);
    EXPECT_EQ(ends.rank(), rank / 2);
  } else {
    EXPECT_THAT(message_of<InvalidArgumentError>(reduce), HasSubstr("not a member"));
    EXPECT_THROW(ends.rank(), InvalidArgumentError);
  }
  runtime.remove_process_set(ends);
  EXPECT_THAT(message_of<InvalidArgumentError>(reduce), HasSubstr("removed"));
}

TEST_F(Collectives, AJoinedRankAddsNothing) {
  for (int batch = 0; batch < rank; ++batch) {
    std::array value = {1};
    runtime.allreduce(value, {.op = Op::kSum});
    EXPECT_EQ(value[0], 2 - batch);
  }
  EXPECT_EQ(runtime.join(), 2);
}

TEST_F(Collectives, AMismatchReachesAllRanksAndLeavesThemUsable) {
  std::vector<float> values(rank == 1 ? 3 : 2, 1);
  EXPECT_THAT(message_of<MismatchError>([&] { runtime.allreduce(values, {.name = "weights"}); }),
              AllOf(HasSubstr("'weights'"), HasSubstr("ranks 0, 2: [2]")));
  EXPECT_EQ(std::uncaught_exceptions(), 0);
  runtime.allreduce(std::span(values).first(2), {.op = Op::kSum, .name = "weights"});
  EXPECT_EQ(values[1], 3);
}

TEST_F(Collectives, BadArgumentsAreRefusedBeforeAnythingIsSent) {
  std::array data = {1.0F, 2.0F};
  const auto refusal = [](const auto& call) { return message_of<InvalidArgumentError>(call); };
  const auto for_view = [&](const TensorView& view) { return refusal([&] { runtime.allreduce(view); }); };
  EXPECT_THAT(for_view(TensorView(data.data(), {-2})), HasSubstr("shape [-2]"));
  EXPECT_THAT(for_view(TensorView(data.data(), {1L << 40, 1L << 40})), HasSubstr("cannot have the shape"));
  EXPECT_THAT(for_view(TensorView(data.data(), {2}, {1, 1})), HasSubstr("one for each dimension"));
  EXPECT_THAT(for_view(TensorView(nullptr, DType::kFloat32, {2})), HasSubstr("null"));
  EXPECT_THAT(for_view(TensorView(data.data(), static_cast<DType>(99), {2})),
              HasSubstr("99 is no hvd::DType"));
  EXPECT_THAT(refusal([&] { runtime.allreduce(data, {.op = static_cast<Op>(-1)}); }),
              HasSubstr("no hvd::Op"));
  EXPECT_THAT(refusal([&] { runtime.allreduce(data, std::span(data).first(1)); }),
              HasSubstr("input's shape"));
  EXPECT_THAT(refusal([&] { runtime.broadcast(data, 3); }), HasSubstr("root rank 3"));
  EXPECT_THAT(refusal([&] { runtime.alltoall(data, {1, 1, 1}); }), HasSubstr("splits"));
  EXPECT_THAT(refusal([&] { runtime.add_process_set({1, 1}); }), HasSubstr("each once"));
  EXPECT_THAT(refusal([&] { runtime.add_process_set({3}); }), HasSubstr("from 0 to 2"));
  EXPECT_THAT(refusal([&] { runtime.allgather(data).to_vector<int>(); }), HasSubstr("another dtype"));
  EXPECT_THROW(runtime.reducescatter(data, {.op = Op::kMax}), UnsupportedError);
}

}  // namespace
}  // namespace hvd::test
