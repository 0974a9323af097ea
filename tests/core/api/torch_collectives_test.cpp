#include <hvdcpp/torch.h>
#include <torch/types.h>

#include "tensors.h"

namespace hvd::test {
namespace {

using TorchCollectives = OnThreeRanks;

TEST_F(TorchCollectives, WhatAdasumIsNotDefinedForIsRefused) {
  const ProcessSet pair = runtime.add_process_set({0, 1});
  const auto refusal = [&](const ReduceOptions& options) {
    return message_of<UnsupportedError>([&] { allreduce(runtime, torch::ones(1), options); });
  };
  EXPECT_THAT(refusal({.op = Op::kAdasum}), HasSubstr("non-power of 2 ranks"));
  EXPECT_THAT(refusal({.op = Op::kAdasum, .process_set = pair}), HasSubstr("non-global process sets"));
  runtime.remove_process_set(pair);
}

TEST_F(TorchCollectives, AllreduceInEachForm) {
  const auto own = [&] { return torch::full({2}, rank + 1.0); };
  const at::Tensor input = own();
  const ReduceOptions sum{.op = Op::kSum};
  EXPECT_THAT(values(allreduce(runtime, input)), ElementsAre(2, 2));
  EXPECT_THAT(values(allreduce_async(runtime, input, sum).wait()), Each(6));
  EXPECT_THAT(values(grouped_allreduce(runtime, {input, input.to(at::kInt)}, sum)[1]), Each(6));
  EXPECT_THAT(values(grouped_allreduce_async(runtime, {input}).wait()[0]), Each(2));
  EXPECT_THAT(values(input), Each(rank + 1));

  EXPECT_TRUE(allreduce_(runtime, input).is_same(input));
  allreduce_async_(runtime, input, sum).wait();
  grouped_allreduce_(runtime, {input}, sum);
  grouped_allreduce_async_(runtime, {input}, sum).wait();
  EXPECT_THAT(values(input), Each(54));

  auto of_a_temporary = allreduce_async_(runtime, own(), sum);
  EXPECT_THAT(values(of_a_temporary.wait()), Each(6));
}

TEST_F(TorchCollectives, APendingTensorThatGetsOtherMemoryKeepsItsOldOne) {
  static constexpr int64_t kCount = 30'000;
  using Change = void (*)(const at::Tensor&);
  const Change changes[] = {[](const at::Tensor& tensor) { tensor.set_data(torch::zeros(kCount)); },
                            [](const at::Tensor& tensor) { tensor.resize_({10 * kCount}).zero_(); }};
  for (const Change change : changes) {
    const at::Tensor read = torch::ones(kCount);
    const at::Tensor written = torch::ones(kCount);
    if (rank != 0) runtime.barrier();
    auto sum = allreduce_async(runtime, read, {.op = Op::kSum});
    auto in_place = allreduce_async_(runtime, written, {.op = Op::kSum});
    change(read);
    change(written);
    const at::Tensor bystanders[] = {torch::full({kCount}, 7.0), torch::full({kCount}, 7.0)};
    if (rank == 0) runtime.barrier();
    EXPECT_TRUE(sum.wait().eq(3).all().item<bool>());
    EXPECT_THAT(message_of<InvalidArgumentError>([&] { in_place.wait(); }), HasSubstr("got other memory"));
    for (const at::Tensor& bystander : bystanders) EXPECT_TRUE(bystander.eq(7).all().item<bool>());
  }
}

TEST_F(TorchCollectives, ScalarsAreGatheredAndSparseIntegersAveragedExactly) {
  const at::Tensor loss = torch::tensor(1.0).requires_grad_();
  (allgather(runtime, loss) * torch::arange(3)).sum().backward();
  EXPECT_EQ(loss.grad().dim(), 0);
  EXPECT_THAT(values(loss.grad()), ElementsAre(rank));

  const at::Tensor counts = torch::tensor({2, -2 * rank - 1, rank == 0 ? -4 : 1}).to_sparse();
  EXPECT_THAT(values(sparse_allreduce(runtime, counts)), ElementsAre(2, -3, 0));
}

TEST_F(TorchCollectives, EveryDtypeKeepsItsValues) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kChar, at::kShort,
                                     at::kInt, at::kLong, at::kByte, at::kUInt16, at::kUInt32, at::kUInt64}) {
    const at::Tensor sum = allreduce(runtime, torch::full({2}, rank + 1).to(dtype), {.op = Op::kSum});
    EXPECT_EQ(sum.scalar_type(), dtype);
    EXPECT_THAT(values(sum), Each(6)) << dtype;
  }
  const at::Tensor float8 = torch::full({1}, rank + 0.5).to(at::kFloat8_e4m3fn);
  EXPECT_THAT(values(allgather(runtime, float8)), ElementsAre(0.5, 1.5, 2.5));
  EXPECT_THAT(message_of<InvalidArgumentError>([&] { allreduce(runtime, float8); }),
              HasSubstr("cannot be reduced"));
}

TEST_F(TorchCollectives, RanksMayDifferInLayout) {
  const at::Tensor numbers = torch::arange(24.0).view({1, 2, 3, 4});
  const at::Tensor layouts[] = {numbers.clone(), numbers.contiguous(at::MemoryFormat::ChannelsLast),
                                numbers.repeat_interleave(2, 3).slice(3, 0, 8, 2)};
  allreduce_(runtime, layouts[rank], {.op = Op::kSum});
  EXPECT_EQ(values(layouts[rank]), values(numbers * 3));

  const at::Tensor complex = torch::complex(torch::ones({1}), torch::full({1}, rank + 1.0));
  const at::Tensor same_values = rank == 0 ? complex.conj().clone().conj() : complex;
  allreduce_(runtime, same_values, {.op = Op::kSum});
  EXPECT_THAT(values(torch::view_as_real(same_values.resolve_conj())), ElementsAre(3, 6));
}

TEST_F(TorchCollectives, TheOtherCollectivesInEachForm) {
  const at::Tensor own = torch::arange(3.0) + 10 * rank;
  EXPECT_THAT(values(broadcast(runtime, own, 1)), ElementsAre(10, 11, 12));
  EXPECT_THAT(values(broadcast_async(runtime, own, 2).wait()), ElementsAre(20, 21, 22));
  EXPECT_THAT(values(broadcast_(runtime, own.clone(), 1)), ElementsAre(10, 11, 12));
  EXPECT_THAT(values(broadcast_async_(runtime, own.clone(), 2).wait()), ElementsAre(20, 21, 22));

  const at::Tensor uneven = own.narrow(0, 0, rank);
  for (const at::Tensor& all : {allgather(runtime, uneven), allgather_async(runtime, uneven).wait(),
                                grouped_allgather(runtime, {own, uneven})[1],
                                grouped_allgather_async(runtime, {own, uneven}).wait()[1]}) {
    EXPECT_THAT(values(all), ElementsAre(10, 20, 21));
  }
  for (const at::Tensor& row :
       {reducescatter(runtime, own), reducescatter_async(runtime, own).wait(),
        grouped_reducescatter(runtime, {own})[0], grouped_reducescatter_async(runtime, {own}).wait()[0]}) {
    EXPECT_THAT(values(row), ElementsAre(10 + rank));
  }
  EXPECT_THAT(values(alltoall(runtime, own).tensor), ElementsAre(rank, 10 + rank, 20 + rank));
  EXPECT_THAT(alltoall_async(runtime, own, {0, 1, 2}).wait().splits, Each(rank));

  const at::Tensor sparse = (torch::arange(4) == rank).mul(6.0).to_sparse();
  EXPECT_THAT(values(sparse_allreduce(runtime, sparse)), ElementsAre(2, 2, 2, 0));
  EXPECT_THAT(values(sparse_allreduce_async(runtime, sparse, {.op = Op::kSum}).wait()),
              ElementsAre(6, 6, 6, 0));
}

TEST_F(TorchCollectives, BlockingFormsHaveHorovodsGradients) {
  const auto gradient = [&](const auto& collective) {
    const at::Tensor input = torch::ones({3}).requires_grad_();
    const at::Tensor output = collective(input);
    (output * (torch::arange(output.size(0)) + 3 * rank)).sum().backward();
    return values(input.grad());
  };
  EXPECT_THAT(gradient([&](const auto& x) { return allreduce(runtime, x, {.op = Op::kSum, .name = "x"}); }),
              ElementsAre(9, 12, 15));
  EXPECT_THAT(gradient([&](const auto& x) { return allgather(runtime, x); }),
              ElementsAre(3 * rank + 3, 3 * rank + 4, 3 * rank + 5));
  EXPECT_THAT(gradient([&](const auto& x) { return reducescatter(runtime, x, {.op = Op::kSum}); }),
              ElementsAre(0, 9, 18));
  EXPECT_THAT(gradient([&](const auto& x) {
                return alltoall(runtime, x, {1, 1, 0}).tensor;
              }),
              ElementsAre(rank, 3 + rank, 0));
  const std::vector<double> of_broadcast = rank == 1 ? std::vector<double>{3, 4, 5} : std::vector<double>(3);
  EXPECT_EQ(gradient([&](const auto& x) { return broadcast(runtime, x, 1); }), of_broadcast);
}

TEST_F(TorchCollectives, AutogradNoticesAWriteInPlace) {
  const at::Tensor factor = torch::ones({1});
  const at::Tensor product = torch::ones({1}).requires_grad_() * factor;
  allreduce_(runtime, factor);
  EXPECT_THAT(message_of<c10::Error>([&] { product.backward(); }),
              HasSubstr("modified by an inplace operation"));
}

TEST_F(TorchCollectives, TensorsThatCannotTravelAreRefused) {
  const auto refusal = [&](const at::Tensor& tensor) {
    return message_of<InvalidArgumentError>([&] { allreduce(runtime, tensor); });
  };
  EXPECT_THAT(refusal({}), HasSubstr("undefined"));
  EXPECT_THAT(refusal(torch::ones({2}).to_sparse()), HasSubstr("sparse_allreduce"));
  EXPECT_THAT(refusal(torch::ones({2}, at::kMeta)), HasSubstr("on meta"));
  EXPECT_THROW(sparse_allreduce(runtime, torch::ones({2})), InvalidArgumentError);
  EXPECT_THROW(reducescatter(runtime, torch::ones({})), InvalidArgumentError);
}

TEST(TorchStreams, ACudaBuildOfLibTorchHasTheFunctionThatTellsTheStream) {
  const bool is_cuda_build = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  EXPECT_EQ(dlsym(RTLD_DEFAULT, detail::kStreamFunction) != nullptr, is_cuda_build);
}

}  // namespace
}  // namespace hvd::test
