// What torch.distributed asks for, on CUDA tensors: groups, flat calls, sends, time limits and callbacks.

#include <atomic>

#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

using namespace std::chrono_literals;

/// Three ranks, with a GPU each or with one for all.
struct GpuGroups : testing::TestWithParam<bool> {
  static void run(const std::function<void(GpuRank&)>& body, Options options = {}) {
    on_gpus({.size = 3, .shares_one_gpu = GetParam(), .options = std::move(options)}, body);
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuGroups, testing::Bool(),
                         [](const auto& info) { return info.param ? "ThroughTheHost" : "Nccl"; });

Tensor slice_of(Tensor tensor, int64_t start, int64_t count, int64_t step = 1) {
  tensor.data += start * sizeof(float);
  tensor.shape = {count};
  if (step != 1) tensor.strides = {step};
  return tensor;
}

/// A group of all three ranks, whose order is not that of their ranks.
class Rotated {
 public:
  explicit Rotated(GpuRank& self)
      : place((self.rank + 1) % 3),
        self_(self),
        set_(self.runtime->add_group("rotated", {2, 0, 1}, 1min, {})) {}

  void run(Collective collective) const {
    collective.set = set_;
    collective.flat = true;
    self_.perform(std::move(collective));
  }

  /// One tensor for each member, each in an allocation of its own.
  std::vector<Tensor> apart(const std::vector<Floats>& parts) const {
    std::vector<Tensor> tensors;
    tensors.reserve(parts.size());
    for (const Floats& part : parts) tensors.push_back(self_.upload(part));
    return tensors;
  }

  std::vector<Floats> read(const std::vector<Tensor>& tensors) const {
    std::vector<Floats> parts;
    parts.reserve(tensors.size());
    for (const Tensor& tensor : tensors) parts.push_back(self_.read(tensor));
    return parts;
  }

  const int place;
  const float own = static_cast<float>(place);

 private:
  GpuRank& self_;
  int set_;
};

TEST_P(GpuGroups, AnAllgatherFillsPartsThatLieApartOrAroundItsInput) {
  run([](GpuRank& self) {
    const Rotated group(self);
    const std::vector<Tensor> even = group.apart({{9, 9}, {9, 9}, {9, 9}});
    group.run({.kind = Kind::kAllgather, .inputs = {self.upload({group.own, 7})}, .outputs = even});
    EXPECT_THAT(group.read(even), ElementsAre(Floats{0, 7}, Floats{1, 7}, Floats{2, 7}));

    const std::vector<Tensor> uneven = group.apart({{}, {9}, {9, 9}});
    group.run({.kind = Kind::kAllgather,
               .inputs = {self.upload(Floats(group.place, group.own))},
               .outputs = uneven});
    EXPECT_THAT(group.read(uneven), ElementsAre(IsEmpty(), Floats{1}, Floats{2, 2}));

    const Tensor whole = self.upload(Floats(3, group.own));
    group.run({.kind = Kind::kAllgather, .inputs = {slice_of(whole, group.place, 1)}, .outputs = {whole}});
    EXPECT_THAT(self.read(whole), ElementsAre(0, 1, 2));

    const Tensor spaced = self.upload(Floats(6, 9));
    group.run({.kind = Kind::kAllgather,
               .inputs = {self.upload({group.own})},
               .outputs = {slice_of(spaced, 0, 3, 2)}});
    EXPECT_THAT(self.read(spaced), ElementsAre(0, 9, 1, 9, 2, 9));
  });
}

// Only one member's parts lie apart, and it must still make the same NCCL calls as the others.
TEST_P(GpuGroups, AReducescatterHasEveryOpAndMayWorkInPlace) {
  run([](GpuRank& self) {
    const Rotated group(self);
    const float term = group.own + 1;
    for (const auto& [op, result] :
         std::vector<std::pair<ReduceOp, Floats>>{{ReduceOp::kAverage, {2, 4, 6}},
                                                  {ReduceOp::kMin, {1, 2, 3}},
                                                  {ReduceOp::kMax, {3, 6, 9}},
                                                  {ReduceOp::kProduct, {6, 48, 162}}}) {
      const Tensor whole = self.upload({term, 2 * term, 3 * term});
      std::vector<Tensor> parts = {slice_of(whole, 0, 1), slice_of(whole, 1, 1), slice_of(whole, 2, 1)};
      if (self.rank == 0) parts = group.apart({{term}, {2 * term}, {3 * term}});
      group.run({.kind = Kind::kReducescatter, .inputs = parts, .outputs = {parts[group.place]}, .op = op});
      EXPECT_THAT(self.read(parts[group.place]), ElementsAre(result[group.place])) << name_of(op);
    }
    const Tensor rows = self.upload(Floats(group.place));
    group.run({.kind = Kind::kReducescatter, .inputs = group.apart({{}, {1}, {2, 2}}), .outputs = {rows}});
    EXPECT_EQ(self.read(rows), Floats(group.place, 3 * group.own));

    Tensor bits = self.upload(Floats(3, group.place == 1 ? 1.5F : 1));
    bits.dtype = DType::kInt32;
    const Tensor own = slice_of(bits, group.place, 1);
    group.run({.kind = Kind::kReducescatter, .inputs = {bits}, .outputs = {own}, .op = ReduceOp::kBitXor});
    EXPECT_THAT(self.read(own), ElementsAre(1.5));
  });
}

TEST_P(GpuGroups, PartsTravelByTheirPlaceInTheGroup) {
  run([](GpuRank& self) {
    const Rotated group(self);
    const Tensor rows = self.upload({10 * group.own, 10 * group.own + 1, 10 * group.own + 2});
    const Tensor received = self.upload(Floats(3 * group.place));
    group.run({.kind = Kind::kAlltoall,
               .inputs = {rows},
               .outputs = {received},
               .splits = Shape{0, 1, 2},
               .received_splits = Shape(3, group.place)});
    const Floats expected[] = {{}, {0, 10, 20}, {1, 2, 11, 12, 21, 22}};
    EXPECT_EQ(self.read(received), expected[group.place]);
    group.run({.kind = Kind::kAlltoall, .inputs = {rows}, .outputs = {rows}});
    EXPECT_THAT(self.read(rows), ElementsAre(group.own, 10 + group.own, 20 + group.own));

    const std::vector<Tensor> parts = self.rank == 0 ? group.apart({{9}, {9}, {9}}) : std::vector<Tensor>();
    group.run({.kind = Kind::kGather, .inputs = {self.upload({group.own})}, .outputs = parts, .root = 0});
    if (self.rank == 0) {
      EXPECT_THAT(group.read(parts), ElementsAre(Floats{0}, Floats{1}, Floats{2}));
    }
    const Tensor back = self.upload({9});
    group.run({.kind = Kind::kScatter, .inputs = parts, .outputs = {back}, .root = 0});
    EXPECT_THAT(self.read(back), ElementsAre(group.own));
    group.run({.kind = Kind::kReduce, .inputs = {back}, .root = 2});
    EXPECT_THAT(self.read(back), ElementsAre(self.rank == 2 ? 3 : group.own));
  });
}

TEST_P(GpuGroups, AFlatSendNeedsOnlyTheSameNumberOfElements) {
  run([](GpuRank& self) {
    const Rotated group(self);
    Tensor tensor = self.upload(Floats(4, group.own));
    if (self.rank == 1) tensor.shape = {2, 2};
    if (self.rank == 1) group.run({.kind = Kind::kSend, .inputs = {tensor}, .root = 2});
    if (self.rank == 2) group.run({.kind = Kind::kReceive, .inputs = {tensor}, .root = 1});
    EXPECT_EQ(self.read(tensor), Floats(4, self.rank == 0 ? 1 : 2));
  });
}

TEST_P(GpuGroups, ARankMaySendToItself) {
  run([](GpuRank& self) {
    const Handle sent =
        self.runtime->submit({.kind = Kind::kSend, .inputs = {self.upload({5})}, .root = self.rank});
    const Handle received =
        self.perform({.kind = Kind::kReceive, .inputs = {self.upload({9})}, .root = self.rank});
    self.runtime->wait(*sent);
    EXPECT_THAT(self.read(received->inputs[0]), ElementsAre(5));
  });
}

TEST_P(GpuGroups, ARingOfSendsInBothDirectionsWaitsForItsProducers) {
  run([](GpuRank& self) {
    const int neighbours[] = {(self.rank + 1) % 3, (self.rank + 2) % 3};
    Gate gate = self.stall(self.current);
    const Tensor own = self.upload(Floats(5000, self.rank));
    std::vector<Handle> batch;
    for (const Kind kind : {Kind::kSend, Kind::kReceive}) {
      for (const int peer : neighbours) {
        const Tensor tensor = kind == Kind::kSend ? own : self.upload(Floats(5000, -1));
        batch.push_back(self.runtime->submit({.kind = kind, .inputs = {tensor}, .root = peer}));
      }
    }
    gate.open();
    for (const Handle& transfer : batch) self.runtime->wait(*transfer);
    for (const int side : {0, 1})
      EXPECT_EQ(self.read(batch[2 + side]->inputs[0]), Floats(5000, neighbours[side]));
  });
}

TEST_P(GpuGroups, AReceiveFromAnySourceMatchesByTagAndMayHaveStrides) {
  run([](GpuRank& self) {
    if (self.rank != 0) {
      self.perform(
          {.kind = Kind::kSend, .inputs = {self.upload(Floats(2, self.rank))}, .root = 0, .tag = self.rank});
      return;
    }
    const Tensor inbox = self.upload(Floats(4));
    for (const int tag : {2, 1}) {
      const Handle received = self.perform({.kind = Kind::kReceive,
                                            .inputs = {slice_of(inbox, tag - 1, 2, 2)},
                                            .root = kAnySource,
                                            .tag = tag});
      EXPECT_EQ(received->value, tag);
    }
    EXPECT_THAT(self.read(inbox), ElementsAre(1, 2, 1, 2));
  });
}

TEST_P(GpuGroups, AWaitThatTimesOutLeavesTheCallPendingForItsCallback) {
  run(
      [](GpuRank& self) {
        std::atomic<int> calls = 0;
        if (self.rank != 0) self.runtime->barrier();
        const Handle sum = self.runtime->submit({.inputs = {self.upload({1})}, .name = "late"});
        self.runtime->on_completion(*sum, [&] { ++calls; });
        if (self.rank == 0) {
          EXPECT_TRUE(
              fails(ErrorCode::kTimeout, "Timed out", [&] { self.runtime->wait_for(*sum, 5ms, {}); }));
          EXPECT_EQ(calls, 0);
          self.runtime->barrier();
        }
        EXPECT_TRUE(eventually([&] { return calls == 1; }));
        self.current = self.side;
        self.runtime->wait_for(*sum, 1min, {});
        EXPECT_THAT(self.read(sum->inputs[0]), ElementsAre(3));
      },
      {.check_deadlock = false});
}

TEST_P(GpuGroups, ATimeLimitEndsItsGroupAndLeavesTheGpuUsable) {
  run(
      [](GpuRank& self) {
        const int group = self.runtime->add_group("all", {0, 1, 2}, 1min, {});
        EXPECT_EQ(self.sum(1, group), 3);
        if (self.rank == 0) {
          const Tensor tensor = self.upload({1});
          EXPECT_TRUE(fails(ErrorCode::kTimeout, "waiting for ranks 1-2",
                            [&] { self.perform({.inputs = {tensor}, .set = group, .time_limit = 5ms}); }));
          EXPECT_THAT(self.read(tensor), ElementsAre(1));
        }
        EXPECT_EQ(self.sum(1), 3);
        EXPECT_TRUE(error_of([&] { self.sum(1, group); }));
        self.runtime->remove_group(group);
      },
      {.check_deadlock = false});
}

TEST(GpuSends, UseOneCommunicatorOfTheTwoRanks) {
  on_gpus({.size = 3}, [](GpuRank& self) {
    if (self.rank == 1) return;
    const Tensor ball = self.upload({1});
    for (const int sender : {0, 2, 0}) {
      self.perform({.kind = sender == self.rank ? Kind::kSend : Kind::kReceive,
                    .inputs = {ball},
                    .root = 2 - self.rank});
    }
    const std::vector<std::string> trace = self.trace();
    EXPECT_EQ(std::ranges::count(trace, "ncclCommInitRankConfig"), 1);
    EXPECT_THAT(trace, AllOf(Contains(HasSubstr("ncclSend")), Contains(HasSubstr("ncclRecv"))));
  });
}

TEST(GpuGroup, LosesItsCommunicatorWhenRemoved) {
  on_gpus({.size = 3}, [](GpuRank& self) {
    if (self.rank == 1) return;
    const int pair = self.runtime->add_group("pair", {2, 0}, 1min, {});
    EXPECT_EQ(self.sum(1, pair), 2);
    self.runtime->remove_group(pair);
    EXPECT_TRUE(eventually([&] { return std::ranges::count(self.trace(), "ncclCommDestroy") == 1; }));
  });
}

}  // namespace
}  // namespace hvd::test
