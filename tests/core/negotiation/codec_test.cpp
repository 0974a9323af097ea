#include "core/negotiation/codec.h"

#include <gtest/gtest.h>

#include "tests/support/errors.h"
#include "tests/support/random.h"
#include "tests/support/requests.h"

namespace hvd::test {
namespace {

using namespace core;

Request unusual_request() {
  Request request{.kind = Kind::kReducescatter,
                  .set = 300,
                  .name = std::string("a\0\xff", 3),
                  .op = ReduceOp::kBitXor,
                  .prescale = 1.0 / 3,
                  .postscale = -1e300,
                  .target = 4095,
                  .tag = 1 << 30,
                  .members = {0, 1, 7},
                  .order = {7, 0, 1},
                  .fusable = false,
                  .joinable = true,
                  .flat = true,
                  .lacks_memory = true};
  request.compression = Compression::kBFloat16;
  request.tensors.push_back(
      {DType::kComplex128, Device::kCuda, {kAnyRows, int64_t{1} << 40}, {1, 0}, {3, 0}});
  request.tensors.emplace_back();
  request.terms.push_back({"subject", "value"});
  return request;
}

/// Checks that the request survives the trip, and returns the bytes that it took.
size_t send_through(Encoder& encoder, Decoder& decoder, const Request& request, uint64_t serial = 0) {
  const Announcement sent{key_of(request, serial), {5}};
  const std::string_view message = encoder.encode({&sent, 1});
  const Announcement received = decoder.decode_announcements(message).at(0);
  EXPECT_TRUE(*received.key.request == request);
  EXPECT_EQ(received.key.serial, serial);
  EXPECT_EQ(received.ranks.to_string(), "rank 5");
  return message.size();
}

constexpr size_t kCachedSize = 6;

TEST(Codec, ARequestSeenBeforeTakesAFewBytes) {
  Encoder encoder(8);
  Decoder decoder;
  EXPECT_GT(send_through(encoder, decoder, unusual_request(), ~uint64_t{0}), 50U);
  EXPECT_EQ(send_through(encoder, decoder, unusual_request(), 1), kCachedSize);
}

TEST(Codec, TheSameNameWithAnotherShapeTravelsWhole) {
  Encoder encoder(8);
  Decoder decoder;
  send_through(encoder, decoder, allreduce("a", kGlobalSet, {4}));
  EXPECT_GT(send_through(encoder, decoder, allreduce("a", kGlobalSet, {5})), kCachedSize);
}

TEST(Codec, AFullCacheStartsAgain) {
  Encoder encoder(2);
  Decoder decoder;
  std::string cached;
  for (const char* name : {"a", "b", "a", "b", "c", "c", "a", "a", "c"}) {
    cached += send_through(encoder, decoder, allreduce(name)) == kCachedSize ? name : "-";
  }
  EXPECT_EQ(cached, "--ab-c-ac");
}

TEST(Codec, CapacityZeroCachesNothing) {
  Encoder encoder(0);
  Decoder decoder;
  const size_t first = send_through(encoder, decoder, allreduce("a"));
  EXPECT_EQ(send_through(encoder, decoder, allreduce("a")), first);
}

TEST(Codec, TheCacheIsBoundedInBytesToo) {
  Encoder encoder(1000);
  Decoder decoder;
  send_through(encoder, decoder, allreduce("a"));
  for (int i = 0; i < 2; ++i)
    EXPECT_GT(send_through(encoder, decoder, allreduce(std::string(200'000, 'x'))), 200'000U);
  EXPECT_EQ(send_through(encoder, decoder, allreduce("a")), kCachedSize);
  for (const char letter : {'x', 'y', 'z'})
    send_through(encoder, decoder, allreduce(std::string(100'000, letter)));
  EXPECT_GT(send_through(encoder, decoder, allreduce("a")), kCachedSize);
}

Batch unusual_decisions() {
  Batch batch;
  batch.push_back({key_of(unusual_request(), 9), {2, 3}, false, 77, ErrorCode::kUnsupported, "no"});
  batch.push_back({key_of(unusual_request())});
  return batch;
}

TEST(Codec, DecisionsSurviveTheTrip) {
  const Batch sent = unusual_decisions();
  const Batch received = Decoder().decode_decisions(Encoder(8).encode(sent));
  const auto fields = [](const Decision& d) {
    return std::tie(*d.key.request, d.key.serial, d.absent, d.same_layout, d.value, d.code, d.objection);
  };
  EXPECT_TRUE(std::ranges::equal(sent, received, {}, fields, fields));
}

TEST(Codec, RefusesAMessageThatIsCutShortOrTooLong) {
  const std::string whole(Encoder(8).encode(unusual_decisions()));
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(fails(ErrorCode::kSystem, "damaged", [&] {
      Decoder().decode_decisions(whole.substr(0, size));
    })) << size;
  }
  EXPECT_TRUE(fails(ErrorCode::kSystem, "damaged", [&] { Decoder().decode_decisions(whole + '\0'); }));
}

TEST(Codec, DamagedBytesAreRefusedOrGiveAWellFormedRequest) {
  const Announcement announcement{key_of(unusual_request()), {1}};
  const std::string whole(Encoder(8).encode(std::vector(2, announcement)));
  int refused = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    std::string message = whole;
    for (int hits = 1 + random.below(3); hits > 0; --hits)
      message[random.below(whole.size())] = static_cast<char>(random.bits());
    const auto error = error_of([&] {
      for (const Announcement& received : Decoder().decode_announcements(message)) {
        EXPECT_LE(received.key.request->kind, Kind::kWaiting);
        for (const TensorSpec& tensor : received.key.request->tensors) {
          EXPECT_LE(tensor.dtype, DType::kComplex128);
          EXPECT_TRUE(tensor.strides.empty() || tensor.strides.size() == tensor.shape.size());
        }
      }
    });
    refused += error ? 1 : 0;
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace hvd::test
