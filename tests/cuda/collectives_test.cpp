// Each collective on CUDA tensors must give the bytes that it gives on CPU tensors.

#include <random>

#include "ops/cpu/half.h"
#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

using Octets = std::vector<uint8_t>;

template <class T>
void fill_as(const Tensor& tensor, int lowest, int highest, unsigned seed) {
  std::minstd_rand random(seed + 1);
  std::generate_n(reinterpret_cast<T*>(tensor.data), tensor.size_bytes() / sizeof(T), [&] {
    return static_cast<T>(static_cast<float>(std::uniform_int_distribution(lowest, highest)(random)));
  });
}

/// Whole numbers so small that no order of a sum or a product rounds.
ops::OwnedTensor sample(DType dtype, Shape shape, unsigned seed, Shape strides = {}) {
  ops::OwnedTensor tensor(dtype, std::move(shape), std::move(strides));
  switch (real_part(dtype)) {
    case DType::kBool: fill_as<uint8_t>(tensor.view, 0, 1, seed); break;
    case DType::kUInt8: fill_as<uint8_t>(tensor.view, 0, 120, seed); break;
    case DType::kUInt16: fill_as<uint16_t>(tensor.view, 0, 30000, seed); break;
    case DType::kUInt32: fill_as<uint32_t>(tensor.view, 0, 1 << 20, seed); break;
    case DType::kUInt64: fill_as<uint64_t>(tensor.view, 0, 1 << 10, seed); break;
    case DType::kInt8: fill_as<int8_t>(tensor.view, -60, 60, seed); break;
    case DType::kInt16: fill_as<int16_t>(tensor.view, -500, 500, seed); break;
    case DType::kInt32: fill_as<int32_t>(tensor.view, -5000, 5000, seed); break;
    case DType::kInt64: fill_as<int64_t>(tensor.view, -5000, 5000, seed); break;
    case DType::kFloat16: fill_as<ops::cpu::Float16>(tensor.view, 1, 5, seed); break;
    case DType::kBFloat16: fill_as<ops::cpu::BFloat16>(tensor.view, 1, 5, seed); break;
    case DType::kFloat32: fill_as<float>(tensor.view, -5, 5, seed); break;
    default: fill_as<double>(tensor.view, -5, 5, seed);
  }
  return tensor;
}

using Samples = std::vector<ops::OwnedTensor>;

Samples of_every_dtype(const Shape& shape, int rank, bool complex_too = true) {
  Samples samples;
  for (size_t index = 0; index < ops::kDTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (complex_too || !is_complex(dtype)) samples.push_back(sample(dtype, shape, 100 * index + rank));
  }
  return samples;
}

Octets octets_of(const Tensor& tensor) {
  const auto* start = reinterpret_cast<const uint8_t*>(tensor.data);
  return {start, start + tensor.size_bytes()};
}

void expect_as_on_cpu(GpuRank& self, const Collective& collective, const Samples& samples,
                      bool in_place = true) {
  Collective on_cpu = collective;
  Collective on_gpu = collective;
  Samples outputs;
  for (const ops::OwnedTensor& input : samples) {
    on_cpu.inputs.push_back(input.view);
    on_gpu.inputs.push_back(self.upload(input.view));
    if (in_place) continue;
    on_cpu.outputs.push_back(outputs.emplace_back(sample(input.view.dtype, input.view.shape, 0)).view);
    on_gpu.outputs.push_back(self.upload(on_cpu.outputs.back()));
  }
  const Handle actual = self.perform(on_gpu);
  const Handle expected = self.perform(on_cpu);
  EXPECT_EQ(actual->received_splits, expected->received_splits);
  for (size_t i = 0; i < samples.size(); ++i) {
    SCOPED_TRACE(
        cat(name_of(collective.kind), " ", name_of(collective.op), " ", name_of(samples[i].view.dtype)));
    EXPECT_EQ(self.read<uint8_t>(actual->output(i)), octets_of(expected->output(i)));
    EXPECT_EQ(self.read<uint8_t>(actual->inputs[i]), octets_of(expected->inputs[i]));
    if (expected->results.empty()) continue;
    EXPECT_EQ(actual->results[i].view.shape, expected->results[i].view.shape);
    EXPECT_EQ(self.read<uint8_t>(actual->results[i].view), octets_of(expected->results[i].view));
  }
}

Samples only(ops::OwnedTensor tensor) {
  Samples samples;
  samples.push_back(std::move(tensor));
  return samples;
}

struct Collectives : testing::TestWithParam<Cluster> {};

INSTANTIATE_TEST_SUITE_P(, Collectives,
                         testing::Values(Cluster{.size = 1}, Cluster{.size = 3},
                                         Cluster{.size = 2, .shares_one_gpu = true}),
                         [](const auto& info) {
                           return info.param.size == 1        ? "Alone"
                                  : info.param.shares_one_gpu ? "ThroughTheHost"
                                                              : "Nccl";
                         });

TEST_P(Collectives, AllreduceHasEveryOpAndDtype) {
  on_gpus(GetParam(), [](GpuRank& self) {
    for (const ReduceOp op :
         {ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      const bool complex_too = op != ReduceOp::kMin && op != ReduceOp::kMax;
      expect_as_on_cpu(self, {.op = op}, of_every_dtype({1031}, self.rank, complex_too));
      // With two of each dtype, they are packed.
      Samples pairs = of_every_dtype({7}, self.rank, complex_too);
      std::ranges::move(of_every_dtype({2, 3}, 9 + self.rank, complex_too), std::back_inserter(pairs));
      expect_as_on_cpu(self, {.op = op, .prescale = 2, .postscale = 0.75}, pairs, /*in_place=*/false);
    }
  });
}

TEST_P(Collectives, BitwiseOpsHaveEveryIntegerDtype) {
  on_gpus(GetParam(), [](GpuRank& self) {
    for (const ReduceOp op : {ReduceOp::kBitAnd, ReduceOp::kBitOr, ReduceOp::kBitXor}) {
      Samples pairs = of_every_dtype({7}, self.rank);
      std::ranges::move(of_every_dtype({2, 3}, 9 + self.rank), std::back_inserter(pairs));
      std::erase_if(pairs, [](const ops::OwnedTensor& tensor) { return !is_integer(tensor.view.dtype); });
      expect_as_on_cpu(self, {.op = op}, pairs);
      expect_as_on_cpu(self, {.kind = Kind::kReduce, .op = op}, pairs, /*in_place=*/false);
    }
  });
}

TEST_P(Collectives, ReduceHasEveryOpAndDtype) {
  on_gpus(GetParam(), [](GpuRank& self) {
    const int root = self.size - 1;
    for (const ReduceOp op : {ReduceOp::kAverage, ReduceOp::kSum, ReduceOp::kMax, ReduceOp::kProduct}) {
      expect_as_on_cpu(
          self, {.kind = Kind::kReduce, .op = op, .prescale = op == ReduceOp::kSum ? 2.0 : 1.0, .root = root},
          of_every_dtype({3, 5}, self.rank, op != ReduceOp::kMax), op != ReduceOp::kSum);
    }
  });
}

TEST_P(Collectives, GatherAndScatterTakeEvenUnevenAndNoRows) {
  on_gpus(GetParam(), [](GpuRank& self) {
    const int root = self.size / 2;
    for (const int rows : {6, 2 * self.rank, 0}) {
      const Samples samples = only(sample(DType::kInt16, {rows, 3}, self.rank));
      for (const Kind kind : {Kind::kGather, Kind::kScatter})
        expect_as_on_cpu(self, {.kind = kind, .root = root}, samples);
    }
  });
}

TEST_P(Collectives, AnOutputGetsWhatAResultWould) {
  on_gpus(GetParam(), [](GpuRank& self) {
    const ops::OwnedTensor input = sample(DType::kFloat32, {6, 2}, self.rank);
    for (const Kind kind :
         {Kind::kAllgather, Kind::kGather, Kind::kScatter, Kind::kAlltoall, Kind::kReducescatter}) {
      const Handle on_cpu = self.perform({.kind = kind, .inputs = {input.view}});
      const Tensor& result = on_cpu->results[0].view;
      const Tensor output = self.upload(sample(result.dtype, result.shape, 7).view);
      const Handle on_gpu =
          self.perform({.kind = kind, .inputs = {self.upload(input.view)}, .outputs = {output}});
      EXPECT_EQ(self.read<uint8_t>(output), octets_of(result)) << name_of(kind);
      EXPECT_THAT(on_gpu->results, IsEmpty());
    }
    const Tensor output = self.upload(Floats(self.size + (self.rank == 0 ? 1 : 0), 9));
    const auto error = error_of(
        [&] { self.perform({.kind = Kind::kAllgather, .inputs = {self.upload({1})}, .outputs = {output}}); });
    EXPECT_EQ(error.has_value(), self.rank == 0);
    EXPECT_THAT(self.read(output), testing::Each(self.rank == 0 ? 9 : 1));
  });
}

TEST_P(Collectives, AnAverageOf64BitIntegersDoesNotWrap) {
  on_gpus(GetParam(), [](GpuRank& self) {
    std::vector<int64_t> numbers(6, INT64_MAX - 1);
    const Tensor tensor = self.upload(
        {.data = reinterpret_cast<std::byte*>(numbers.data()), .dtype = DType::kInt64, .shape = {6}});
    const Handle rows =
        self.perform({.kind = Kind::kReducescatter, .inputs = {tensor}, .op = ReduceOp::kAverage});
    EXPECT_EQ(self.read<int64_t>(rows->results[0].view), std::vector<int64_t>(6 / self.size, INT64_MAX - 1));
    self.perform({.inputs = {tensor}, .op = ReduceOp::kAverage});
    EXPECT_EQ(self.read<int64_t>(tensor), numbers);
  });
}

TEST_P(Collectives, BroadcastMovesAnyDtypeFromAnyRoot) {
  on_gpus(GetParam(), [](GpuRank& self) {
    for (int root = 0; root < self.size; ++root) {
      expect_as_on_cpu(self, {.kind = Kind::kBroadcast, .root = root}, of_every_dtype({3, 5}, self.rank));
      expect_as_on_cpu(self, {.kind = Kind::kBroadcast, .root = root}, of_every_dtype({8}, self.rank), false);
      expect_as_on_cpu(self, {.kind = Kind::kBroadcast, .root = root},
                       only(sample(DType::kInt16, {}, self.rank)), false);
    }
  });
}

TEST_P(Collectives, AllgatherTakesEvenUnevenAndNoRows) {
  on_gpus(GetParam(), [](GpuRank& self) {
    for (const int rows : {4, 2 * self.rank, 0}) {
      expect_as_on_cpu(self, {.kind = Kind::kAllgather}, of_every_dtype({rows, 3}, self.rank));
    }
  });
}

TEST_P(Collectives, AlltoallTakesEvenAndUnevenSplits) {
  on_gpus(GetParam(), [](GpuRank& self) {
    std::vector<int64_t> splits(self.size);
    for (int member = 0; member < self.size; ++member) splits[member] = (2 * self.rank + member) % 4;
    const Samples rows = only(sample(DType::kInt16, {12, 5}, self.rank));
    expect_as_on_cpu(self, {.kind = Kind::kAlltoall}, rows);
    expect_as_on_cpu(self, {.kind = Kind::kAlltoall, .splits = splits}, rows);
  });
}

TEST_P(Collectives, ReducescatterSharesOutAnyNumberOfRows) {
  on_gpus(GetParam(), [](GpuRank& self) {
    for (const int rows : {6, 7, 1, 0}) {
      const Samples samples = of_every_dtype({rows, 3}, self.rank);
      expect_as_on_cpu(self, {.kind = Kind::kReducescatter}, samples);
      expect_as_on_cpu(self, {.kind = Kind::kReducescatter, .op = ReduceOp::kAverage, .prescale = 2},
                       samples);
    }
  });
}

TEST_P(Collectives, RanksMayDifferInLayout) {
  on_gpus(GetParam(), [](GpuRank& self) {
    const Shape strides = self.rank == 0 ? Shape{1, 24, 6} : Shape{};
    for (const Kind kind : {Kind::kAllreduce, Kind::kBroadcast, Kind::kAllgather, Kind::kAlltoall,
                            Kind::kReducescatter, Kind::kReduce, Kind::kGather, Kind::kScatter}) {
      for (const DType dtype : {DType::kUInt8, DType::kFloat32, DType::kComplex128}) {
        expect_as_on_cpu(self, {.kind = kind}, only(sample(dtype, {6, 5, 4}, self.rank, strides)));
      }
    }
  });
}

TEST_P(Collectives, LeaveNoDeviceMemoryBehind) {
  on_gpus(GetParam(), [](GpuRank& self) {
    expect_as_on_cpu(self, {.kind = Kind::kAllgather}, of_every_dtype({2}, self.rank));
    expect_as_on_cpu(self, {.op = ReduceOp::kAverage}, of_every_dtype({2}, self.rank));
    self.runtime->barrier();
    EXPECT_TRUE(eventually([&] { return emulator::pooled_bytes(self.gpu) == 0; }));
  });
}

TEST(GpuReduction, AFloat16AverageDoesNotOverflowOnTheWay) {
  on_gpus({.size = 3}, [](GpuRank& self) {
    ops::cpu::Float16 large(49152.0F);
    const Tensor tensor =
        self.upload({.data = reinterpret_cast<std::byte*>(&large), .dtype = DType::kFloat16, .shape = {1}});
    self.perform({.inputs = {tensor}, .op = ReduceOp::kAverage});
    EXPECT_THAT(self.read<uint16_t>(tensor), ElementsAre(large.bits));
  });
}

TEST(GpuJoin, ARankThatNeverUsedAGpuAddsEachOpsIdentityOnTheOneThatItNames) {
  const std::string job = unique_job();
  on_threads(2, [&](int rank) {
    GpuRank self(launch_of(job, rank, 2), rank + 4);
    self.runtime->streams().prefer_gpu(self.gpu);
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      if (rank == 1) break;
      expect_as_on_cpu(self, {.op = op, .prescale = 2},
                       of_every_dtype({5}, rank, op == ReduceOp::kSum || op == ReduceOp::kProduct));
    }
    EXPECT_EQ(self.runtime->join(), 0);
    EXPECT_THAT(self.trace(), Contains("ncclCommInitRankConfig"));
  });
}

TEST(GpuJoin, WithoutANameItIsTheGpuOfItsLocalRank) {
  on_gpus([](GpuRank& self) {
    if (self.rank == 0) {
      EXPECT_EQ(self.sum(3), 3);
    }
    self.runtime->join();
    EXPECT_EQ(self.runtime->streams().gpu()->index(), self.rank);
  });
}

TEST(GpuProcessSets, EachGetsOneCommunicatorAtItsFirstUseAndLosesItWhenRemoved) {
  on_gpus({.size = 3}, [](GpuRank& self) {
    const int pair = self.runtime->add_process_set({0, 2});
    EXPECT_THAT(self.trace(), IsEmpty());
    for (int turn = 0; turn < 3; ++turn) {
      EXPECT_EQ(self.sum(1), 3);
      if (self.rank == 1) continue;
      EXPECT_EQ(self.sum(self.rank + 1, pair), 4);
    }
    EXPECT_EQ(std::ranges::count(self.trace(), "ncclCommInitRankConfig"), self.rank == 1 ? 1 : 2);
    self.runtime->remove_process_set(pair);
    EXPECT_EQ(std::ranges::count(self.trace(), "ncclCommDestroy"), self.rank == 1 ? 0 : 1);
    EXPECT_EQ(self.sum(1), 3);
  });
}

// On one stream, ranks that issued these in their own orders would wait for each other in a circle.
TEST(GpuProcessSets, OverlappingOnesAreIssuedInOneOrder) {
  on_gpus({.size = 3}, [](GpuRank& self) {
    std::vector<int> sets(3);
    for (int first = 0; first < 3; ++first)
      sets[first] = self.runtime->add_process_set({first, (first + 1) % 3});
    std::vector<Handle> pending;
    for (int turn = 0; turn < 10; ++turn) {
      for (const int set : {sets[self.rank], sets[(self.rank + 2) % 3]}) {
        pending.push_back(self.runtime->submit(
            {.inputs = {self.upload({float(set + turn)})}, .set = set, .fusable = false}));
      }
    }
    for (const Handle& operation : pending) {
      self.runtime->wait(*operation);
      const float each = operation->key.request->set + operation->key.serial;
      EXPECT_THAT(self.read(operation->inputs[0]), ElementsAre(2 * each));
    }
  });
}

}  // namespace
}  // namespace hvd::test
