#include "core/negotiation/validation.h"

#include <gmock/gmock.h>

#include "core/engine/collective.h"
#include "tests/support/errors.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;
using testing::HasSubstr;

std::string mismatch_of(const Request& usual, const std::function<void(Request&)>& change) {
  Request odd = usual;
  change(odd);
  std::vector<Announcement> variants;
  variants.push_back({key_of(odd), {3}});
  variants.push_back({key_of(usual), RankSet::range(0, 8).without({3})});
  std::string text = find_mismatch(variants);
  std::swap(variants[0], variants[1]);
  EXPECT_EQ(find_mismatch(variants), text) << "the text depends on the order of arrival";
  return text;
}

TEST(Validation, SaysWhoSaidWhat) {
  EXPECT_EQ(
      mismatch_of(allreduce("w", 2, {1024, 512}), [](Request& r) { r.tensors[0].shape[1] = 256; }),
      "allreduce 'w' on process set 2: ranks disagree on the shape (Mismatched ALLREDUCE tensor shapes).\n"
      "  ranks 0-2, 4-7: [1024, 512]\n"
      "  rank 3:         [1024, 256]\n"
      "Check that every rank builds the same model and makes the same calls.");
}

TEST(Validation, NamesTheFieldAndTheOddValue) {
  const auto expect = [](const char* field, const char* value, const std::function<void(Request&)>& change) {
    Request usual = allreduce("");
    usual.kind = Kind::kBroadcast;
    usual.tensors.push_back({.shape = {kAnyRows, 2}});
    usual.terms.push_back({"the rate", "0.1"});
    const std::string text = mismatch_of(usual, change);
    EXPECT_THAT(text, HasSubstr(cat("ranks disagree on ", field)));
    EXPECT_THAT(text, HasSubstr(cat("rank 3:         ", value, "\n")));
  };
  expect("the kind of operation", "allgather", [](Request& r) { r.kind = Kind::kAllgather; });
  expect("the number of tensors", "0", [](Request& r) { r.tensors.clear(); });
  expect("the op", "Max", [](Request& r) { r.op = ReduceOp::kMax; });
  expect("the scale factors", "prescale 1.0000000000000002, postscale 1",
         [](Request& r) { r.prescale += 0x1p-52; });
  expect("the root", "5", [](Request& r) { r.target = 5; });
  expect("the members", "ranks 1-2", [](Request& r) { r.members = {1, 2}; });
  expect("the dtype of tensor 0", "int8", [](Request& r) { r.tensors[0].dtype = DType::kInt8; });
  expect("the shape of tensor 1", "[*, 3]", [](Request& r) { r.tensors[1].shape[1] = 3; });
  expect("the device of tensor 1", "CUDA", [](Request& r) { r.tensors[1].device = Device::kCuda; });
  expect("the rate", "nothing", [](Request& r) { r.terms.clear(); });
  expect("the decay", "2", [](Request& r) { r.terms.push_back({"the decay", "2"}); });
}

TEST(Validation, RefusesWhatOneRankCanSeeIsWrong) {
  const auto refused = [](ErrorCode code, const char* words, Collective collective, const Tensor& input) {
    collective.inputs.push_back(input);
    return fails(code, words, [&] { prepare(std::move(collective), {.members = {0, 2}}, 0); });
  };
  constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;
  const Tensor rows{.shape = {3}};
  EXPECT_TRUE(refused(kInvalid, "invalid root rank 1", {.kind = Kind::kBroadcast, .root = 1}, rows));
  EXPECT_TRUE(
      refused(kInvalid, "must be finite", {.prescale = std::numeric_limits<double>::infinity()}, rows));
  EXPECT_TRUE(refused(kInvalid, "Min is not defined for complex64", {.op = ReduceOp::kMin},
                      {.dtype = DType::kComplex64}));
  EXPECT_TRUE(refused(kInvalid, "a scalar", {.kind = Kind::kAlltoall}, {}));
  EXPECT_TRUE(refused(kInvalid, "each output", {.outputs = std::vector<Tensor>(1)}, rows));
  EXPECT_TRUE(refused(kInvalid, "3 rows do not divide among 2", {.kind = Kind::kAlltoall}, rows));
  for (const Shape& splits : {Shape{3}, Shape{-1, 4}, Shape{2, 2}}) {
    EXPECT_TRUE(refused(kInvalid, "splits is [", {.kind = Kind::kAlltoall, .splits = splits}, rows));
  }
  EXPECT_TRUE(refused(ErrorCode::kUnsupported, "not Max",
                      {.kind = Kind::kReducescatter, .op = ReduceOp::kMax}, rows));
  EXPECT_TRUE(
      refused(kInvalid, "invalid destination rank -1", {.kind = Kind::kSend, .root = kAnySource}, rows));
  EXPECT_TRUE(refused(kInvalid, "the tag is -1", {.kind = Kind::kReceive, .tag = -1}, rows));
  EXPECT_TRUE(refused(kInvalid, "BitwiseOr is not defined for float32", {.op = ReduceOp::kBitOr}, rows));
  EXPECT_TRUE(refused(kInvalid, "cannot be scaled", {.op = ReduceOp::kBitOr, .prescale = 2}, rows));
  EXPECT_TRUE(refused(ErrorCode::kUnsupported, "only in an allreduce",
                      {.kind = Kind::kReduce, .op = ReduceOp::kAdasum}, rows));
}

TEST(Validation, RefusesFlatTensorsThatDoNotFitEachOther) {
  const auto refused = [](const char* words, Collective collective, const Shape& in, const Shape& out) {
    collective.flat = true;
    for (const int64_t size : in) collective.inputs.push_back({.shape = {size}});
    for (const int64_t size : out) collective.outputs.push_back({.shape = {size}});
    return fails(ErrorCode::kInvalidArgument, words, [&] {
      prepare(std::move(collective), {.members = {0, 2}}, 0);
    });
  };
  EXPECT_TRUE(refused("5 elements, which do not divide among 2", {.kind = Kind::kAllgather}, {2}, {5}));
  EXPECT_TRUE(refused("2 elements in the input, but 3", {.kind = Kind::kAllgather}, {2}, {6}));
  EXPECT_TRUE(refused("takes 2 inputs on this rank, not 3", {.kind = Kind::kReducescatter}, {1, 1, 1}, {1}));
  EXPECT_TRUE(refused("takes 0 outputs", {.kind = Kind::kGather, .root = 2}, {1}, {1, 1}));
  EXPECT_TRUE(refused("takes 2 inputs", {.kind = Kind::kScatter}, {}, {1}));
  EXPECT_TRUE(
      refused("one dtype", {.kind = Kind::kAllgather, .outputs = {{.dtype = DType::kInt8}}}, {1}, {1}));
  for (const Shape& splits : {Shape{4}, Shape{-1, 5}, Shape{1, 2}, Shape{2, 2, 1}}) {
    EXPECT_TRUE(refused("the input is split into [", {.kind = Kind::kAlltoall, .splits = splits}, {4}, {4}));
  }
}

}  // namespace
}  // namespace hvd::test
