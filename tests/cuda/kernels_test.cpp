// The kernel that packs and unpacks, on every alignment and on lengths around its vectors and blocks. The
// emulation's memory is as aligned as the address that stands for it, so UBSan sees a misaligned vector.

#include <random>

#include "ops/cpu/half.h"
#include "ops/cuda/convert.h"
#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

using ops::cuda::kBlockElements;
using ops::cuda::kVectorSize;

/// Where a run lies on one side of a conversion. Untouched elements surround it.
template <class T>
size_t append_run(std::vector<T>& elements, size_t misalignment, size_t count) {
  constexpr size_t kLength = kVectorSize / sizeof(T);
  const size_t start = (elements.size() / kLength + 1) * kLength + misalignment;
  elements.resize(start + count + 1, static_cast<T>(77.0F));
  return start;
}

template <class T>
Tensor upload_elements(GpuRank& self, std::vector<T>& elements) {
  return self.upload({.data = reinterpret_cast<std::byte*>(elements.data()),
                      .dtype = DType::kUInt8,
                      .shape = {static_cast<int64_t>(elements.size() * sizeof(T))}});
}

/// `Value` is the type in which the CPU would compute.
template <class From, class To, class Value>
void expect_conversion(GpuRank& self, DType from, DType to, double factor = 1.0) {
  constexpr size_t kLongest = kVectorSize / std::min(sizeof(From), sizeof(To));
  std::vector<std::array<size_t, 3>> cases;
  for (size_t i = 0; i < kVectorSize / sizeof(From); ++i) {
    for (size_t j = 0; j < kVectorSize / sizeof(To); ++j) cases.push_back({i, j, 2 * kLongest + i + j});
  }
  for (size_t count = 0; count <= 2 * kLongest; ++count) cases.push_back({0, 0, count});
  for (const size_t count : {kBlockElements - 1, kBlockElements, kBlockElements + 1}) {
    cases.push_back({0, 0, count});
  }
  cases.push_back({1, 0, kBlockElements + 300});
  cases.push_back({0, 1, kBlockElements + 300});

  std::minstd_rand random(1);
  std::uniform_real_distribution<float> numbers(std::is_unsigned_v<From> ? 0 : -40, 40);
  std::vector<From> inputs;
  std::vector<To> expected;
  for (auto& [i, j, count] : cases) {
    i = append_run(inputs, i, count);
    j = append_run(expected, j, count);
    for (size_t k = 0; k < count; ++k) {
      inputs[i + k] = static_cast<From>(numbers(random));
      expected[j + k] = static_cast<To>(static_cast<Value>(inputs[i + k]) * static_cast<Value>(factor));
    }
  }
  std::vector<To> untouched(expected.size(), static_cast<To>(77.0F));
  const Tensor source = upload_elements(self, inputs);
  const Tensor target = upload_elements(self, untouched);
  self.read<uint8_t>(target);

  const ops::cuda::SharedGpu& gpu = self.runtime->streams().gpu();
  ops::cuda::ConvertBatch batch({ops::cuda::scalar_of(from), ops::cuda::scalar_of(to), 1.0, factor});
  for (const auto& [i, j, count] : cases) {
    batch.add(source.data + i * sizeof(From), target.data + j * sizeof(To), count);
  }
  batch.launch(gpu);
  gpu->drain([] {});
  const std::vector<uint8_t> actual = self.read<uint8_t>(target);
  EXPECT_EQ(std::memcmp(actual.data(), expected.data(), actual.size()), 0)
      << name_of(from) << " to " << name_of(to);
}

template <class Narrow, class Wide, class Value>
void expect_both_ways(GpuRank& self, DType narrow, DType wide, double factor) {
  expect_conversion<Narrow, Wide, Value>(self, narrow, wide, factor);
  expect_conversion<Wide, Narrow, Value>(self, wide, narrow, factor);
}

TEST(GpuKernels, BitsAreCopiedOnEveryAlignment) {
  GpuRank self({}, 0);
  expect_conversion<uint8_t, uint8_t, int64_t>(self, DType::kUInt8, DType::kUInt8);
  expect_conversion<uint16_t, uint16_t, int64_t>(self, DType::kUInt16, DType::kUInt16);
  expect_conversion<uint32_t, uint32_t, int64_t>(self, DType::kUInt32, DType::kUInt32);
  expect_conversion<uint64_t, uint64_t, int64_t>(self, DType::kUInt64, DType::kUInt64);
}

TEST(GpuKernels, IntegersAreWidenedOnEveryAlignment) {
  GpuRank self({}, 0);
  expect_both_ways<int8_t, int32_t, int64_t>(self, DType::kInt8, DType::kInt32, 3);
  expect_both_ways<int16_t, int32_t, int64_t>(self, DType::kInt16, DType::kInt32, 1);
  expect_both_ways<int32_t, int64_t, int64_t>(self, DType::kInt32, DType::kInt64, 3);
}

TEST(GpuKernels, FloatsAreScaledAndCompressedOnEveryAlignment) {
  using ops::cpu::BFloat16;
  using ops::cpu::Float16;
  GpuRank self({}, 0);
  expect_conversion<float, float, float>(self, DType::kFloat32, DType::kFloat32, 0.3);
  expect_conversion<double, double, double>(self, DType::kFloat64, DType::kFloat64, 0.3);
  expect_both_ways<Float16, BFloat16, float>(self, DType::kFloat16, DType::kBFloat16, 0.3);
  expect_both_ways<Float16, float, float>(self, DType::kFloat16, DType::kFloat32, 0.3);
  expect_both_ways<BFloat16, float, float>(self, DType::kBFloat16, DType::kFloat32, 1);
  expect_both_ways<Float16, double, float>(self, DType::kFloat16, DType::kFloat64, 1);
}

// The emulated NCCL ends the process if the ranks' calls differ.
TEST(GpuKernels, RanksWhoseTensorsAreAlignedDifferentlyMakeTheSameCalls) {
  on_gpus([](GpuRank& self) {
    for (const Kind kind : {Kind::kAllreduce, Kind::kBroadcast}) {
      std::vector<Tensor> tensors;
      for (const int64_t count : {3, 16, 21}) {
        std::vector<uint8_t> bytes(count + 16, 1 + self.rank);
        Tensor& tensor = tensors.emplace_back(upload_elements(self, bytes));
        tensor.data += self.rank * count % 16;
        tensor.shape = {count};
      }
      self.perform({.kind = kind, .inputs = tensors});
      for (const Tensor& tensor : tensors)
        EXPECT_THAT(self.read<uint8_t>(tensor), testing::Each(kind == Kind::kAllreduce ? 3 : 1));
    }
  });
}

}  // namespace
}  // namespace hvd::test
