#include "core/engine/fast_path.h"

#include <numeric>

#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

using namespace core;

constexpr int kFastRanks = 3;

/// The first of a rank's numbers is 100 times the rank.
Floats numbers_of(int rank, size_t count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), 100.0F * static_cast<float>(rank));
  return values;
}

enum class Outcome : uint8_t { kDisagreed, kAgreed, kCarried };

/// One rank's fast path, with no engine around it, so that a late rank cannot make it fall back.
struct FastRank {
  FastRank(ops::shm::LocalPeers& host, int rank)
      : exchanger(host), set{{RankSet::range(0, kFastRanks)}, kGlobalSet, rank} {}

  Outcome run(Collective collective, Floats& values) {
    if (collective.inputs.empty()) collective.inputs = {view_of(values)};
    operation = prepare(std::move(collective), set, set.rank);
    EXPECT_TRUE(path.offer(exchanger.offer(), *operation, set));
    while (!exchanger.exchange([] { return false; })) continue;
    if (!path.compare(exchanger, set)) return Outcome::kDisagreed;
    if (!path.has_payloads()) return Outcome::kAgreed;
    path.execute(*operation, set);
    return Outcome::kCarried;
  }

  Floats result() const {
    const Tensor& made = operation->results.at(0).view;
    const auto* first = reinterpret_cast<const float*>(made.data);
    return {first, first + made.shape[0]};
  }

  ops::shm::Exchanger exchanger;
  SetContext set;
  FastPath path;
  Handle operation;
};

void on_fast_ranks(const std::function<void(FastRank&, int)>& body) {
  on_hosts(kFastRanks, [&](ops::shm::LocalPeers& host, int rank) {
    FastRank self(host, rank);
    body(self, rank);
  });
}

TEST(FastPath, CarriesWhatKeepsItsShape) {
  on_fast_ranks([](FastRank& self, int rank) {
    Floats values = numbers_of(rank, 2);
    EXPECT_EQ(self.run({.op = ReduceOp::kAverage, .postscale = 2}, values), Outcome::kCarried);
    EXPECT_EQ(values, (Floats{200, 202}));
    values = numbers_of(rank, 2048);
    EXPECT_EQ(self.run({.kind = Kind::kBroadcast, .root = 1}, values), Outcome::kCarried);
    EXPECT_EQ(values, numbers_of(1, 2048));
  });
}

TEST(FastPath, CarriesRowsOfAnyNumber) {
  on_fast_ranks([](FastRank& self, int rank) {
    Floats values = numbers_of(rank, rank);
    EXPECT_EQ(self.run({.kind = Kind::kAllgather}, values), Outcome::kCarried);
    EXPECT_EQ(self.result(), (Floats{100, 200, 201}));

    values = numbers_of(rank, 4);
    EXPECT_EQ(self.run({.kind = Kind::kReducescatter}, values), Outcome::kCarried);
    EXPECT_EQ(self.result(), (std::vector<Floats>{{300, 303}, {306}, {309}})[rank]);

    EXPECT_EQ(self.run({.kind = Kind::kAlltoall, .splits = {{rank, 0, 1}}}, values), Outcome::kCarried);
    EXPECT_EQ(self.result(), (std::vector<Floats>{{100, 200, 201}, {}, {0, 101, 202}})[rank]);
    EXPECT_EQ(self.operation->received_splits, (std::vector<Shape>{{0, 1, 2}, {0, 0, 0}, {1, 1, 1}})[rank]);
  });
}

TEST(FastPath, NoRankUsesPayloadsIfOneHasNone) {
  on_fast_ranks([](FastRank& self, int rank) {
    Floats values(rank == 1 ? 5000 : 1);
    EXPECT_EQ(self.run({.kind = Kind::kAllgather}, values), Outcome::kAgreed);
    values.resize(4);
    Tensor spaced{.data = view_of(values).data, .shape = {2}, .strides = rank == 2 ? Shape{2} : Shape{}};
    EXPECT_EQ(self.run({.inputs = {std::move(spaced)}}, values), Outcome::kAgreed);
  });
}

TEST(FastPath, LeavesAnOutputThatOverlapsItsInputToTheExecutor) {
  on_fast_ranks([](FastRank& self, int /*rank*/) {
    Floats values(3);
    const Tensor input{.data = view_of(values).data, .shape = {2}};
    const Tensor output{.data = input.data + sizeof(float), .shape = {2}};
    EXPECT_EQ(self.run({.inputs = {input}, .outputs = {output}}, values), Outcome::kAgreed);
  });
}

TEST(FastPath, TwoRanksLeaveEachOthersValuesWhole) {
  on_ranks(2, [](Runtime& runtime, int rank) {
    for (int step = 0; step < 200; ++step) {
      Floats values(1000, static_cast<float>(step + rank) + 0.1F);
      runtime.wait(*runtime.submit(sum_of(values), Schedule::kOnWait));
      ASSERT_EQ(values,
                Floats(1000, (static_cast<float>(step) + 0.1F) + (static_cast<float>(step + 1) + 0.1F)));
    }
  });
}

TEST(FastPath, LeavesABroadcastWithSplitsToTheExecutor) {
  on_fast_ranks([](FastRank& self, int /*rank*/) {
    Floats values(2);
    EXPECT_EQ(self.run({.kind = Kind::kBroadcast, .splits = {{0, 1, 0}}}, values), Outcome::kAgreed);
  });
}

TEST(FastPath, AllRanksNoticeOneThatDiffers) {
  on_fast_ranks([](FastRank& self, int rank) {
    Floats values(rank == 0 ? 3 : 2);
    EXPECT_EQ(self.run({}, values), Outcome::kDisagreed);
    values.resize(2);
    EXPECT_EQ(self.run({.name = rank == 1 ? "loss" : "los"}, values), Outcome::kDisagreed);
    EXPECT_EQ(self.run({.op = rank == 2 ? ReduceOp::kMax : ReduceOp::kSum}, values), Outcome::kDisagreed);
    EXPECT_EQ(self.run({}, values), Outcome::kCarried);
  });
}

TEST(FastPath, TakesTurnsWithNegotiationAsRanksComeLateOrDoNotWait) {
  on_ranks(kFastRanks, [](Runtime& runtime, int rank) {
    for (int step = 0; step < 300; ++step) {
      if (step % 17 == rank) std::this_thread::sleep_for(std::chrono::microseconds(400));
      Floats values{static_cast<float>(step + rank)};
      runtime.wait(*runtime.submit(sum_of(values), step % 13 == rank ? Schedule::kNow : Schedule::kOnWait));
      ASSERT_EQ(values[0], 3 * step + 3);
    }
  });
}

}  // namespace
}  // namespace hvd::test
