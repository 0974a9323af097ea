#include <gtest/gtest.h>

#include "ops/cpu/adasum.h"
#include "ops/cpu/half.h"
#include "ops/residual.h"
#include "tests/support/simulated_mpi.h"

namespace hvd::ops::mpi {
namespace {

using Member = SimulatedCluster::Member;

/// Hosts of those sizes, to which the ranks are dealt in turn, so that a host's ranks are not consecutive.
std::vector<RankSet> deal_ranks(const std::vector<int>& sizes) {
  std::vector<RankSet> hosts(sizes.size());
  for (int position = 0, rank = 0; position < std::ranges::max(sizes); ++position) {
    for (size_t host = 0; host < sizes.size(); ++host) {
      if (position < sizes[host]) hosts[host].add(rank++);
    }
  }
  return hosts;
}

template <class T, class Value>
std::vector<T> tabulated(size_t count, const Value& value) {
  std::vector<T> values(count);
  T* next = values.data();
  for (size_t i = 0; i < count; ++i) next[i] = static_cast<T>(value(i));
  return values;
}

template <class T>
Bytes memory_of(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

/// `values` as three tensors, so that segments and stripes cross their ends.
template <class T>
std::vector<Piece> as_three_pieces(std::vector<T>& values) {
  std::vector<Piece> pieces;
  const std::array ends{size_t{0}, values.size() / 7, values.size() / 7 + values.size() / 9, values.size()};
  for (size_t i = 0; i < 3; ++i) {
    std::byte* data = memory_of(values).data() + ends[i] * sizeof(T);
    pieces.push_back({data, data, (ends[i + 1] - ends[i]) * sizeof(T)});
  }
  return pieces;
}

/// One part of a call for each member, adjacent in memory.
template <class T = int32_t>
struct MemberParts {
  /// `count(member)` elements, which are `value(member, index)`.
  template <class Count, class Value>
  MemberParts(size_t members, const Count& count, const Value& value)
      : layout(members, count), values(layout.size()) {
    for (size_t member = 0; member < members; ++member) {
      const std::span<T> part = layout[member].of(values.data());
      for (size_t i = 0; i < part.size(); ++i) part.data()[i] = static_cast<T>(value(member, i));
      out.push_back(std::as_writable_bytes(part));
    }
    in.assign(out.begin(), out.end());
  }

  Layout layout;
  std::vector<T> values;
  std::vector<ConstBytes> in;
  std::vector<Bytes> out;
};

constexpr auto kUnset = [](size_t, size_t) { return -1; };

void check_allreduce(const Member& self, size_t count) {
  auto values = tabulated<float>(count, [&](size_t i) { return i % 1000 < 500 ? i % 251 + self.rank : 0; });
  self.backend.allreduce(as_three_pieces(values), {.prescale = 2, .divisor = static_cast<int>(self.size)});
  EXPECT_TRUE(values == tabulated<float>(count, [&](size_t i) {
                return i % 1000 < 500 ? i % 251 * 2 + self.size - 1 : 0;
              }));
}

void check_broadcast(const Member& self, size_t count, size_t root) {
  auto values = tabulated<int32_t>(count, [&](size_t i) { return i + self.rank; });
  self.backend.broadcast(as_three_pieces(values), static_cast<int>(root));
  EXPECT_TRUE(values == tabulated<int32_t>(count, [&](size_t i) { return i + root; }));
}

void check_reducescatter(const Member& self, const std::function<size_t(size_t)>& count) {
  const MemberParts sent(self.size, count, [&](size_t to, size_t i) { return i + to + self.rank; });
  std::vector<int32_t> result(count(self.rank));
  self.backend.reducescatter(sent.in, memory_of(result), {.dtype = DType::kInt32});
  EXPECT_TRUE(result == tabulated<int32_t>(result.size(), [&](size_t i) {
                return (i + self.rank) * self.size + self.size * (self.size - 1) / 2;
              }));
}

/// `count(from, to)` elements go between two members, by `call(in, out)`.
template <class Count, class Call>
void check_exchange(const Member& self, const Count& count, const Call& call) {
  const auto value = [](size_t from, size_t to, size_t i) { return i + 1031 * from + 1'000'003 * to; };
  const auto count_received = [&](size_t from) { return count(from, self.rank); };
  const MemberParts sent(
      self.size, [&](size_t to) { return count(self.rank, to); },
      [&](size_t to, size_t i) { return value(self.rank, to, i); });
  const MemberParts received(self.size, count_received, kUnset);
  call(sent.in, received.out);
  EXPECT_TRUE(received.values == MemberParts(self.size, count_received, [&](size_t from, size_t i) {
                                   return value(from, self.rank, i);
                                 }).values);
}

void check_allgather(const Member& self, const std::function<size_t(size_t)>& count) {
  const MemberParts expected(self.size, count, [](size_t from, size_t i) { return i + 1031 * from; });
  const MemberParts received(self.size, count, kUnset);
  self.backend.allgather(expected.in[self.rank], received.out);
  EXPECT_TRUE(received.values == expected.values);
}

void check_gather(const Member& self, const std::function<size_t(size_t)>& count, size_t root) {
  check_exchange(
      self, [&](size_t from, size_t to) { return to == root ? count(from) : 0; },
      [&](const auto& in, const auto& out) { self.backend.gather(in, out, static_cast<int>(root)); });
}

void check_scatter(const Member& self, const std::function<size_t(size_t)>& count, size_t root) {
  check_exchange(
      self, [&](size_t from, size_t to) { return from == root ? count(to) : 0; },
      [&](const auto& in, const auto& out) { self.backend.scatter(in, out, static_cast<int>(root)); });
}

void check_alltoall_uniform(const Member& self, const std::function<size_t(size_t)>& count) {
  check_exchange(
      self, [&](size_t, size_t to) { return count(to); },
      [&](const auto& in, const auto& out) { self.backend.alltoall_uniform(in, out); });
}

/// The ranks' values differ, and their sum does not fit.
template <class T>
void check_wide_average(const Member& self, DType dtype, T highest, size_t count) {
  const Reduction average{.dtype = dtype, .divisor = static_cast<int>(self.size)};
  const T own = self.rank == 0 ? static_cast<T>(highest - static_cast<T>(self.size)) : highest;
  std::vector<T> values(count, own);
  self.backend.allreduce(as_three_pieces(values), average);
  EXPECT_TRUE(values == std::vector<T>(count, highest - 1));
  const MemberParts<T> sent(
      self.size, [&](size_t) { return count / self.size + 1; }, [&](size_t, size_t) { return own; });
  values.assign(count / self.size + 1, 0);
  self.backend.reducescatter(sent.in, memory_of(values), average);
  EXPECT_TRUE(values == std::vector<T>(values.size(), highest - 1));
}

/// The sum of one 256 and many ones, each of which a bfloat16 of 256 would drop.
void check_small_bfloat16_sum(const Member& self) {
  std::vector values(1, cpu::BFloat16(self.rank == 0 ? 256.0F : 1.0F));
  self.backend.allreduce(as_three_pieces(values), {.dtype = DType::kBFloat16});
  EXPECT_EQ(static_cast<float>(values[0]),
            static_cast<float>(cpu::BFloat16(255.0F + static_cast<float>(self.size))));
}

std::vector<float> summed_as_int8(const Member& self, std::vector<float> values, Residual* residual) {
  const Bytes bytes = memory_of(values);
  self.backend.allreduce_int8(std::array{Int8Piece{{bytes.data(), bytes.data(), bytes.size()}, residual}},
                              {});
  return values;
}

class OnSimulatedHosts : public testing::TestWithParam<std::vector<int>> {
 protected:
  /// Short messages make many segments of little data.
  SimulatedCluster cluster{deal_ranks(GetParam()), {Pipelining::kShortestMessage, 2}};
};

TEST_P(OnSimulatedHosts, EveryCollectiveGivesTheRightValues) {
  cluster.run([](const Member& self) {
    for (const size_t count : {0, 1, 3001, 140'001}) {
      check_allreduce(self, count);
      check_broadcast(self, count, count % self.size);
      const auto uneven = [&](size_t member) {
        return member % 3 * count / self.size + (member == 1 ? count % 2 : 0);
      };
      check_reducescatter(self, uneven);
      check_reducescatter(self, [&](size_t member) { return member == 2 ? count / 4 : 0; });
      check_allgather(self, uneven);
      check_gather(self, uneven, count % self.size);
      check_scatter(self, uneven, (count + 1) % self.size);
      check_alltoall_uniform(self, [&](size_t member) { return uneven(member) / 4 + count % 2; });
    }
  });
}

TEST_P(OnSimulatedHosts, PartialResultsNeitherOverflowNorLoseSmallTerms) {
  cluster.run([](const Member& self) {
    check_small_bfloat16_sum(self);
    for (const size_t count : {3, 66'000}) check_wide_average<int8_t>(self, DType::kInt8, 127, count);
    check_wide_average<int64_t>(self, DType::kInt64, INT64_MAX, 100);
    for (const size_t count : {3, 33'000}) {
      std::vector halves(count, cpu::Float16(32768.0F));
      self.backend.allreduce(as_three_pieces(halves),
                             {.dtype = DType::kFloat16, .divisor = static_cast<int>(self.size)});
      EXPECT_TRUE(
          std::ranges::all_of(halves, [](cpu::Float16 half) { return static_cast<float>(half) == 32768; }));
    }
  });
}

TEST_P(OnSimulatedHosts, Int8GivesAllTheSameBitsAndItsResidualsHoldAllThatWasRounded) {
  constexpr size_t kCount = 100'001;
  cluster.run([](const Member& self) {
    Residual residual;
    const auto term = [](size_t i) { return i / 5000 % 4 == 0 ? 0 : i % 251; };
    std::vector<float> result = summed_as_int8(
        self, tabulated<float>(kCount, [&](size_t i) { return term(i) * (self.rank + 1); }), &residual);
    std::vector<float> of_first = result;
    self.backend.broadcast(as_three_pieces(of_first), 0);
    EXPECT_TRUE(result == of_first);
    std::vector<float> errors(kCount);
    residual.copy_to(errors);
    self.backend.allreduce(as_three_pieces(errors), {});
    const size_t weight = self.size * (self.size + 1) / 2;
    for (size_t i = 0; self.rank == 0 && i < kCount; ++i) {
      ASSERT_NEAR(result[i] + errors[i], term(i) * weight, 0.05);
      ASSERT_NEAR(result[i], term(i) * weight, 5.0 * 250 * weight / 254);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Sizes, OnSimulatedHosts,
                         testing::Values(std::vector{2, 2}, std::vector{3, 2, 4}, std::vector(8, 1),
                                         std::vector(11, 1), std::vector{2, 3, 2, 2, 2, 2, 2, 2, 2},
                                         std::vector{1, 3, 1, 1, 2, 1, 1, 1}));

TEST(SimulatedHosts, TheRanksOfAHostShareTheSendingOfLargeTransfers) {
  constexpr size_t kCount = size_t{3} << 16;
  constexpr size_t kStripe = kCount * sizeof(int32_t) / 3;
  SimulatedCluster(deal_ranks({3, 3})).run([&](const Member& self) {
    std::vector<int32_t> values(kCount, 1);
    self.backend.allreduce(as_three_pieces(values), {.dtype = DType::kInt32});
    EXPECT_EQ(self.mpi.take_traffic().bytes, kStripe);
    check_allgather(self, [&](size_t) { return kCount / 6; });
    EXPECT_EQ(self.mpi.take_traffic().bytes, kStripe / 2);
    check_reducescatter(self, [&](size_t) { return kCount / 6; });
    EXPECT_EQ(self.mpi.take_traffic().bytes, kStripe / 2);
  });
}

TEST(SimulatedHosts, OnlyTheLeadersSendSmallSumsAndRowCounts) {
  SimulatedCluster(deal_ranks({4, 4, 4})).run([](const Member& self) {
    const size_t to_other_leaders = self.rank < 3 ? 2 : 0;
    check_small_bfloat16_sum(self);
    EXPECT_EQ(self.mpi.take_traffic().messages, to_other_leaders);
    check_wide_average<int8_t>(self, DType::kInt8, 127, 3);
    EXPECT_EQ(self.mpi.take_traffic().messages, 2 * to_other_leaders);
    check_alltoall_uniform(self, [](size_t) { return 2; });
    EXPECT_EQ(self.mpi.take_traffic().messages, to_other_leaders);
  });
}

TEST(SimulatedHosts, MessagesHaveTheSizeThatSuitsTheNetwork) {
  for (const Pipelining pipelining : {kOverTcp, kOverRdma}) {
    SimulatedCluster(deal_ranks({1, 1}), pipelining).run([&](const Member& self) {
      std::vector<int32_t> values(size_t{1} << 19, 1);
      self.backend.allreduce(as_three_pieces(values), {.dtype = DType::kInt32});
      EXPECT_EQ(self.mpi.take_traffic().longest_message, pipelining.message_size);
    });
  }
}

/// The most that any host has of each. docs/scaling.md has this table.
struct Cost {
  size_t peers;
  size_t messages;
  size_t bytes;
  size_t rounds;
};

struct CountedOperation {
  const char* name;
  std::function<void(const Member&)> run;
  Cost cost;
};

std::ostream& operator<<(std::ostream& out, const CountedOperation& operation) {
  return out << operation.name;
}

constexpr size_t kHosts = 1024;
constexpr size_t kFloats = 16 * kHosts;
constexpr auto kEven = [](size_t) { return kFloats / kHosts; };

void sum_ones(const Member& self, Backend& backend, float expected) {
  std::vector<float> values(kFloats, 1);
  backend.allreduce(
      std::array{Piece{memory_of(values).data(), memory_of(values).data(), sizeof(float) * kFloats}}, {});
  EXPECT_EQ(values[self.rank * 16], expected);
}

std::vector<CountedOperation> counted_operations() {
  return {
      {"start",
       [](const Member& self) {
         EXPECT_EQ(self.context.comm.allgather(self.rank, *self.context.waiter)[777], 777U);
       },
       {19, 10, 8184, 10}},
      {"small_allreduce", check_small_bfloat16_sum, {24, 9, 36, 8}},
      {"allreduce", [](const Member& self) { sum_ones(self, self.backend, kHosts); }, {19, 29, 130944, 20}},
      {"int8",
       [](const Member& self) {
         EXPECT_NEAR(summed_as_int8(self, std::vector<float>(kFloats, 1), nullptr).back(), kHosts, 0.1);
       },
       {13, 14, 145880, 20}},
      {"reducescatter", [](const Member& self) { check_reducescatter(self, kEven); }, {19, 11, 65472, 10}},
      {"reduce",
       [](const Member& self) {
         check_reducescatter(self, [](size_t member) { return member == 5 ? kFloats : 0; });
       },
       {10, 2, 65536, 10}},
      {"allgather", [](const Member& self) { check_allgather(self, kEven); }, {19, 19, 65472, 10}},
      {"broadcast", [](const Member& self) { check_broadcast(self, kFloats, 5); }, {3, 4, 131072, 10}},
      {"gather", [](const Member& self) { check_gather(self, kEven, 5); }, {10, 2, 36864, 10}},
      {"scatter", [](const Member& self) { check_scatter(self, kEven, 5); }, {10, 20, 73656, 10}},
      {"row_counts",
       [](const Member& self) { check_alltoall_uniform(self, [](size_t) { return 2; }); },
       {19, 10, 40960, 10}},
  };
}

class On1024Hosts : public testing::TestWithParam<CountedOperation> {};

TEST_P(On1024Hosts, AnOperationCostsWhatTheDocsSay) {
  std::mutex mutex;
  Cost most{};
  SimulatedCluster(deal_ranks(std::vector(kHosts, 1))).run([&](const Member& self) {
    GetParam().run(self);
    const Traffic traffic = self.mpi.take_traffic();
    const std::scoped_lock lock(mutex);
    most = {std::max(most.peers, traffic.peers.size()), std::max(most.messages, traffic.messages),
            std::max(most.bytes, traffic.bytes), std::max(most.rounds, traffic.rounds)};
  });
  const auto fields = [](Cost cost) {
    return std::array{cost.peers, cost.messages, cost.bytes, cost.rounds};
  };
  EXPECT_EQ(fields(most), fields(GetParam().cost));
}

INSTANTIATE_TEST_SUITE_P(Operations, On1024Hosts, testing::ValuesIn(counted_operations()),
                         [](const auto& info) { return info.param.name; });

TEST(SimulatedHosts, AdasumTalksToFewHosts) {
  SimulatedCluster(deal_ranks(std::vector(64, 1))).run([](const Member& self) {
    const auto rank = static_cast<int>(self.rank);
    sum_ones(self, *cpu::make_adasum_backend(self.backend, 64, rank, rank), 1);
    EXPECT_LE(self.mpi.take_traffic().peers.size(), 21U);
  });
}

}  // namespace
}  // namespace hvd::ops::mpi
