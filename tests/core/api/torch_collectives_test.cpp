#include <hvdcpp/torch.h>
#include <torch/types.h>

#include "tensors.h"

namespace hvd::test {
namespace {

using TorchCollectives = OnThreeRanks;

TEST_F(TorchCollectives, WhatAdasumIsNotDefinedForIsRefused) {
  const ProcessSet pair = runtime.add_process_set({0, 1});
  const auto refusal = [&](const ReduceOptions& options) {
    return message_of<UnsupportedError>([&] { allreduce(runtime, ones(1), options); });
  };
  if (device().is_cpu()) {  // The GPUs of one host are averaged, whatever their number.
    EXPECT_THAT(refusal({.op = Op::kAdasum}), HasSubstr("non-power of 2 ranks"));
  }
  EXPECT_THAT(refusal({.op = Op::kAdasum, .process_set = pair}), HasSubstr("non-global process sets"));
  runtime.remove_process_set(pair);
}

TEST_F(TorchCollectives, AllreduceInEachForm) {
  const auto own = [&] { return full({2}, rank + 1.0); };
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
  const Change changes[] = {[](const at::Tensor& tensor) { tensor.set_data(zeros(kCount)); },
                            [](const at::Tensor& tensor) { tensor.resize_({10 * kCount}).zero_(); }};
  for (const Change change : changes) {
    if (device().is_cuda() && change == changes[1])
      continue;  // A resize of CUDA memory can only be reported.
    const at::Tensor read = ones(kCount);
    const at::Tensor written = ones(kCount);
    if (rank != 0) runtime.barrier();
    auto sum = allreduce_async(runtime, read, {.op = Op::kSum});
    auto in_place = allreduce_async_(runtime, written, {.op = Op::kSum});
    change(read);
    change(written);
    const at::Tensor bystanders[] = {full({kCount}, 7.0), full({kCount}, 7.0)};
    if (rank == 0) runtime.barrier();
    EXPECT_TRUE(sum.wait().eq(3).all().item<bool>());
    EXPECT_THAT(message_of<InvalidArgumentError>([&] { in_place.wait(); }), HasSubstr("got other memory"));
    for (const at::Tensor& bystander : bystanders) EXPECT_TRUE(bystander.eq(7).all().item<bool>());
  }
}

TEST_F(TorchCollectives, ScalarsAreGatheredAndSparseIntegersAveragedExactly) {
  const at::Tensor loss = torch::tensor(1.0, device()).requires_grad_();
  (allgather(runtime, loss) * arange(3)).sum().backward();
  EXPECT_EQ(loss.grad().dim(), 0);
  EXPECT_THAT(values(loss.grad()), ElementsAre(rank));

  const at::Tensor counts = torch::tensor({2, -2 * rank - 1, rank == 0 ? -4 : 1}, device()).to_sparse();
  EXPECT_THAT(values(sparse_allreduce(runtime, counts)), ElementsAre(2, -3, 0));
}

TEST_F(TorchCollectives, EveryDtypeKeepsItsValues) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kChar, at::kShort,
                                     at::kInt, at::kLong, at::kByte, at::kUInt16, at::kUInt32, at::kUInt64}) {
    const at::Tensor sum = allreduce(runtime, full({2}, rank + 1).to(dtype), {.op = Op::kSum});
    EXPECT_EQ(sum.scalar_type(), dtype);
    EXPECT_THAT(values(sum), Each(6)) << dtype;
  }
  const at::Tensor float8 = full({1}, rank + 0.5).to(at::kFloat8_e4m3fn);
  EXPECT_THAT(values(allgather(runtime, float8)), ElementsAre(0.5, 1.5, 2.5));
  EXPECT_THAT(message_of<InvalidArgumentError>([&] { allreduce(runtime, float8); }),
              HasSubstr("cannot be reduced"));
}

TEST_F(TorchCollectives, RanksMayDifferInLayout) {
  const at::Tensor numbers = arange(24.0).view({1, 2, 3, 4});
  const at::Tensor layouts[] = {numbers.clone(), numbers.contiguous(at::MemoryFormat::ChannelsLast),
                                numbers.repeat_interleave(2, 3).slice(3, 0, 8, 2)};
  allreduce_(runtime, layouts[rank], {.op = Op::kSum});
  EXPECT_EQ(values(layouts[rank]), values(numbers * 3));

  const at::Tensor complex = torch::complex(ones({1}), full({1}, rank + 1.0));
  const at::Tensor same_values = rank == 0 ? complex.conj().clone().conj() : complex;
  allreduce_(runtime, same_values, {.op = Op::kSum});
  EXPECT_THAT(values(torch::view_as_real(same_values.resolve_conj())), ElementsAre(3, 6));
}

TEST_F(TorchCollectives, TheOtherCollectivesInEachForm) {
  const at::Tensor own = arange(3.0) + 10 * rank;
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

  const at::Tensor sparse = (arange(4) == rank).mul(6.0).to_sparse();
  EXPECT_THAT(values(sparse_allreduce(runtime, sparse)), ElementsAre(2, 2, 2, 0));
  EXPECT_THAT(values(sparse_allreduce_async(runtime, sparse, {.op = Op::kSum}).wait()),
              ElementsAre(6, 6, 6, 0));
}

TEST_F(TorchCollectives, ThoseWithARootInEachForm) {
  const at::Tensor own = arange(3) + 10 * rank;
  const auto on_root = [&](const std::vector<double>& all) {
    return rank == 1 ? all : std::vector<double>();
  };
  EXPECT_EQ(values(reduce(runtime, own, 1)), on_root({10, 11, 12}));
  EXPECT_EQ(values(reduce_async(runtime, own, 1, {.op = Op::kBitOr}).wait()), on_root({30, 31, 30}));
  const at::Tensor kept = own.clone();
  reduce_(runtime, kept, 1, {.op = Op::kMax});
  reduce_async_(runtime, kept, 1, {.op = Op::kSum}).wait();
  EXPECT_EQ(values(kept)[0], rank == 1 ? 40 : 10 * rank);
  EXPECT_EQ(kept._version(), rank == 1 ? 2 : 0);

  EXPECT_EQ(values(gather(runtime, own[0], 1)), on_root({0, 10, 20}));
  EXPECT_EQ(values(gather_async(runtime, own.narrow(0, 0, rank), 1).wait()), on_root({10, 20, 21}));
  EXPECT_THAT(values(scatter(runtime, own, 2)), ElementsAre(20 + rank));
  EXPECT_EQ(scatter_async(runtime, own, 2, {0, 1, 2}).wait().numel(), rank);
}

TEST_F(TorchCollectives, OutFormsWriteIntoTheCallersTensor) {
  const at::Tensor own = arange(3.0) + 10 * rank;
  const at::Tensor first = own.narrow(0, 0, 1);
  const at::Tensor out = zeros({3, 2}).select(1, 0);
  const at::Tensor row = zeros(1);
  const auto expect = [&](const at::Tensor& returned, const std::vector<double>& expected) {
    EXPECT_TRUE(returned.is_same(expected.size() == 1 ? row : out));
    EXPECT_EQ(values(returned), expected);
    returned.zero_();
  };
  expect(allreduce_out(runtime, out, own), {10, 11, 12});
  EXPECT_EQ(out._version(), 2);
  expect(allreduce_async_out(runtime, out, own).wait(), {10, 11, 12});
  expect(broadcast_out(runtime, out, own, 2), {20, 21, 22});
  expect(allgather_out(runtime, out, first), {0, 10, 20});
  expect(grouped_allgather_async_out(runtime, {out}, {first}).wait()[0], {0, 10, 20});
  expect(alltoall_out(runtime, out, own).tensor, {0.0 + rank, 10.0 + rank, 20.0 + rank});
  expect(reducescatter_out(runtime, row, own), {10.0 + rank});
  expect(scatter_out(runtime, row, own, 2), {20.0 + rank});
  EXPECT_EQ(values(gather_out(runtime, rank == 0 ? out : at::Tensor(), first, 0)).size(), rank == 0 ? 3 : 0);
  EXPECT_THAT(values(reduce_out(runtime, row, first, 0)), ElementsAre(rank == 0 ? 10 : 0));

  const auto refusal = [&](const at::Tensor& output, const at::Tensor& input) {
    return message_of<InvalidArgumentError>([&] { allgather_out(runtime, output, input); });
  };
  EXPECT_THAT(refusal(out.to(at::kByte), first.to(at::kFloat8_e5m2)), HasSubstr("same dtype"));
  EXPECT_THAT(refusal(out, first.clone().requires_grad_()), HasSubstr("no gradient"));
}

TEST_F(TorchCollectives, AReceiveWritesInPlaceAndASendKeepsItsTensor) {
  const int next = (rank + 1) % 3;
  const int previous = (rank + 2) % 3;
  const at::Tensor inbox = zeros({200, 200}).t();
  auto sent = send_async(runtime, full({200, 200}, rank + 1.0), next, {.tag = 7});
  EXPECT_EQ(recv(runtime, inbox, kAnySource, {.tag = 7}), previous);
  sent.wait();
  EXPECT_TRUE(inbox.eq(previous + 1).all().item<bool>());
  auto received = recv_async(runtime, inbox, next);
  send(runtime, zeros({200, 200}), previous);
  EXPECT_EQ(received.wait(), next);
  EXPECT_EQ(inbox._version(), 2);
}

TEST_F(TorchCollectives, BlockingFormsHaveHorovodsGradients) {
  const auto gradient = [&](const auto& collective) {
    const at::Tensor input = ones({3}).requires_grad_();
    const at::Tensor output = collective(input);
    (output * (arange(output.size(0)) + 3 * rank)).sum().backward();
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
  EXPECT_THAT(gradient([&](const auto& x) { return gather(runtime, x, 0); }),
              ElementsAre(3 * rank, 3 * rank + 1, 3 * rank + 2));
  const std::vector<double> of_scatter = rank == 1 ? std::vector<double>{3, 6, 0} : std::vector<double>(3);
  EXPECT_EQ(gradient([&](const auto& x) { return scatter(runtime, x, 1, {0, 1, 1}); }), of_scatter);
  const at::Tensor reduced = reduce(runtime, ones({}).requires_grad_(), 0);
  if (rank == 0) {
    EXPECT_THAT(message_of<UnsupportedError>([&] { reduced.backward(); }), HasSubstr("no gradient"));
  }
}

TEST_F(TorchCollectives, AutogradNoticesAWriteInPlace) {
  const at::Tensor factor = ones({1});
  const at::Tensor product = ones({1}).requires_grad_() * factor;
  allreduce_(runtime, factor);
  EXPECT_THAT(message_of<c10::Error>([&] { product.backward(); }),
              HasSubstr("modified by an inplace operation"));
}

TEST_F(TorchCollectives, TensorsThatCannotTravelAreRefused) {
  const auto refusal = [&](const at::Tensor& tensor) {
    return message_of<InvalidArgumentError>([&] { allreduce(runtime, tensor); });
  };
  EXPECT_THAT(refusal({}), HasSubstr("undefined"));
  EXPECT_THAT(refusal(ones({2}).to_sparse()), HasSubstr("sparse_allreduce"));
  EXPECT_THAT(refusal(torch::ones({2}, at::kMeta)), HasSubstr("on meta"));
  EXPECT_THROW(sparse_allreduce(runtime, ones({2})), InvalidArgumentError);
  EXPECT_THROW(reducescatter(runtime, ones({})), InvalidArgumentError);
}

TEST(TorchStreams, ACudaBuildOfLibTorchHasTheFunctionThatTellsTheStream) {
  const bool is_cuda_build = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  EXPECT_EQ(dlsym(RTLD_DEFAULT, detail::kStreamFunction) != nullptr, is_cuda_build);
}

}  // namespace
}  // namespace hvd::test
