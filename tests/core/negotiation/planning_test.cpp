#include <gtest/gtest.h>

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

TEST(Buckets, RunBackwardsAndLeaveALargeParameterAlone) {
  using Plan = std::vector<std::vector<size_t>>;
  const std::vector<size_t> sizes{4, 4, 100, 2, 0, 8};
  EXPECT_EQ(plan_buckets(sizes, 10), Plan({{5, 4, 3}, {2}, {1, 0}}));
  EXPECT_EQ(plan_buckets(sizes, 9), Plan({{5, 4}, {3}, {2}, {1, 0}}));
  EXPECT_EQ(plan_buckets({}, 10), Plan());
}

}  // namespace
}  // namespace hvd::test
