#include <benchmark/benchmark.h>

#include "core/negotiation/codec.h"
#include "core/negotiation/negotiator.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/workers.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using ops::DType;

constexpr int64_t kKiB = 1024;

/// Two sources and a result.
class Operands {
 public:
  explicit Operands(size_t size) : a_(size), b_(size), out_(size) {
    for (const ops::Buffer* buffer : {&a_, &b_, &out_}) std::memset(buffer->data(), 0x3c, size);
  }

  void average(DType dtype, ops::Extent extent) const {
    const std::array<const std::byte*, 2> sources{a_.data(), b_.data()};
    ops::cpu::reduce({.dtype = dtype, .divisor = 2}, sources, extent.offset, out_.data() + extent.offset,
                     extent.size);
  }

 private:
  ops::Buffer a_;
  ops::Buffer b_;
  ops::Buffer out_;
};

void reduce(benchmark::State& state, DType dtype) {
  const auto size = static_cast<size_t>(state.range(0) * kKiB);
  const Operands operands(size);
  while (state.KeepRunning()) operands.average(dtype, {0, size});
  state.SetBytesProcessed(state.iterations() * state.range(0) * kKiB);
}
BENCHMARK_CAPTURE(reduce, float32, DType::kFloat32)->ArgName("KiB")->Arg(4)->Arg(64)->Arg(16 * kKiB);
BENCHMARK_CAPTURE(reduce, float16, DType::kFloat16)->ArgName("KiB")->Arg(64);
BENCHMARK_CAPTURE(reduce, bfloat16, DType::kBFloat16)->ArgName("KiB")->Arg(64);

/// What one rank of a host does for a cached request: it encodes its own word and hears everyone's.
void negotiate(benchmark::State& state) {
  const auto size = static_cast<int>(state.range(0));
  const core::Key key = key_of(allreduce("encoder.3.weight"));
  std::vector<core::Decoder> decoders(size);
  std::vector<std::string> messages;
  for (int rank = 0; rank < size; ++rank) {
    const std::vector<core::Announcement> announcements{{key, {rank}}};
    core::Encoder encoder(1);
    decoders[rank].decode_announcements(encoder.encode(announcements));
    messages.emplace_back(encoder.encode(announcements));
  }
  const std::vector<core::Announcement> own{{key, {0}}};
  core::Encoder encoder(1);
  core::Negotiator negotiator(size);
  while (state.KeepRunning()) {
    benchmark::DoNotOptimize(encoder.encode(own));
    core::Batch decided;
    for (int rank = 0; rank < size; ++rank) {
      negotiator.receive(std::move(decoders[rank].decode_announcements(messages[rank])[0]), decided);
    }
    benchmark::DoNotOptimize(decided.at(0));
  }
}
BENCHMARK(negotiate)->ArgName("ranks")->Arg(2)->Arg(8)->Arg(64)->Arg(4096);

/// `spread` keeps small work on one core. So that the gain shows below its grain too, it is given an extent
/// that it will split, and each share is mapped back onto the real size.
void spread(benchmark::State& state) {
  using ops::cpu::Workers;
  if (!Workers::unavailable().empty()) return state.SkipWithError(Workers::unavailable().c_str());
  const ops::Extent whole{0, static_cast<size_t>(state.range(0) * kKiB)};
  const auto threads = static_cast<size_t>(state.range(1));
  const Operands operands(whole.size);
  Workers workers(static_cast<int>(threads));
  while (state.KeepRunning()) {
    workers.spread({0, threads * Workers::kGrain}, [&](ops::Extent share) {
      operands.average(DType::kFloat32, whole.share(share.offset / Workers::kGrain, threads));
    });
  }
  state.SetBytesProcessed(state.iterations() * state.range(0) * kKiB);
}
BENCHMARK(spread)
    ->ArgNames({"KiB", "threads"})
    ->ArgsProduct({{32, 64, 128, 256, 512, 1024}, {1, 2}})
    ->UseRealTime();

}  // namespace
}  // namespace hvd::test
