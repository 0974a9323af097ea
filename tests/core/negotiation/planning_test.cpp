#include <gtest/gtest.h>

#include <numeric>

#include "core/negotiation/fusion.h"
#include "core/training/buckets.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;

/// One all-reduce of 16 bytes for each letter.
Batch batch_of(std::string_view letters) {
  Batch batch;
  for (const char letter : letters) batch.push_back({key_of(allreduce({letter}))});
  return batch;
}

std::string plan_of(const Batch& batch, size_t threshold) {
  std::string text;
  for (const FusedDecisions& group : plan_fusion(batch, threshold)) {
    if (!text.empty()) text += ' ';
    for (const Decision* decision : group) text += decision->key.request->name;
  }
  return text;
}

/// The plan for "abc" after a change to b.
std::string plan_with(const std::function<void(Request&, Decision&)>& change) {
  Batch batch = batch_of("abc");
  Request request = allreduce("b");
  change(request, batch[1]);
  batch[1].key = key_of(request);
  return plan_of(batch, 1024);
}

TEST(Fusion, FillsGroupsUpToTheThreshold) {
  EXPECT_EQ(plan_of(batch_of("abcde"), 80), "abcde");
  EXPECT_EQ(plan_of(batch_of("abcde"), 32), "ab cd e");
  EXPECT_EQ(plan_of(batch_of("abcde"), 31), "a b c d e");
  EXPECT_EQ(plan_of(batch_of("abc"), 0), "a b c");
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.tensors[0].shape = {1000}; }), "a b c");
}

TEST(Fusion, ReachesPastWhatCannotShareAGroup) {
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.kind = Kind::kBroadcast; }), "ac b");
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.kind = Kind::kAllgather; }), "ac b");
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.set = 1; }), "ac b");
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.op = ReduceOp::kMax; }), "ac b");
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.prescale = 2; }), "ac b");
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.postscale = 2; }), "ac b");
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.target = 1; }), "ac b");
  EXPECT_EQ(plan_with([](Request& r, Decision&) { r.fusable = false; }), "ac b");
  EXPECT_EQ(plan_with([](Request&, Decision& d) { d.absent = {1}; }), "ac b");
  EXPECT_EQ(plan_with([](Request&, Decision& d) { d.objection = "no"; }), "ac b");
}

TEST(Fusion, NothingMovesAcrossABarrierOrAChangeOfTheSets) {
  for (const Kind kind : {Kind::kBarrier, Kind::kRemoveSet, Kind::kJoin, Kind::kLeave}) {
    EXPECT_EQ(plan_with([&](Request& r, Decision&) { r.kind = kind; }), "a b c");
  }
}

TEST(Buckets, KeepTheOrderAndTheLimitAndLeaveALargeParameterAlone) {
  using Plan = std::vector<std::vector<size_t>>;
  const std::vector<size_t> sizes{4, 4, 100, 2, 0, 8};
  const std::vector<size_t> order{5, 3, 4, 2, 0, 1};
  EXPECT_EQ(plan_buckets(order, sizes, 10), Plan({{5, 3, 4}, {2}, {0, 1}}));
  EXPECT_EQ(plan_buckets(order, sizes, 9), Plan({{5}, {3, 4}, {2}, {0, 1}}));
  EXPECT_EQ(plan_buckets({}, sizes, 10), Plan());
}

/// How many parameters each bucket has, for parameters of these sizes in KiB.
std::vector<size_t> bucket_lengths(std::vector<size_t> sizes) {
  for (size_t& size : sizes) size <<= 10;
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<size_t> lengths;
  for (const auto& bucket : plan_buckets(order, sizes, SIZE_MAX)) lengths.push_back(bucket.size());
  return lengths;
}

TEST(Buckets, AreSmallAtBothEndsAndGrowWithTheModel) {
  for (const size_t mebibytes : {4, 64, 160, 4000}) {
    const std::vector<size_t> lengths = bucket_lengths(std::vector<size_t>(mebibytes, 1024));
    EXPECT_EQ(lengths.front(), 1);
    EXPECT_EQ(lengths.back(), 1);
    EXPECT_EQ(std::ranges::max(lengths), std::clamp<size_t>(mebibytes / 16, 1, 25));
  }
}

TEST(Buckets, AreNotMadeForAFewBytes) {
  using Lengths = std::vector<size_t>;
  EXPECT_EQ(bucket_lengths(Lengths(100, 16)), Lengths{100});
  EXPECT_EQ(bucket_lengths({8, 16384, 8, 16384, 8}), Lengths({2, 2, 1}));
}

}  // namespace
}  // namespace hvd::test
