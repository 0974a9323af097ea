// Every processor must round alike. These digests are the same on x86-64 and, in `make test-aarch64`, on Arm.
// They change only with the order of a kernel's arithmetic. Other tests check that the values are right.

#include <gtest/gtest.h>

#include "ops/base/hmac.h"
#include "ops/cpu/half.h"
#include "ops/cpu/int8.h"
#include "tests/support/random.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

/// Numbers of both signs whose products and sums need rounding.
template <class T>
std::vector<T> inexact_numbers(int seed) {
  Random random(seed);
  std::vector<T> values(1038);
  for (T& value : values) value = T(random.below(1 << 20) / 65521.0 - 8);
  return values;
}

template <class T>
std::byte* bytes_in(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

template <class T>
std::string digest_of(const std::vector<T>& values, std::string_view earlier = "") {
  const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
  return ops::hmac_sha256(earlier, bytes).substr(0, 16);
}

/// A scaled average and a product of three sources.
template <class T>
std::string digest_of_reductions(ops::DType dtype) {
  std::array inputs{inexact_numbers<T>(1), inexact_numbers<T>(2), inexact_numbers<T>(3)};
  const std::array<const std::byte*, 3> sources{bytes_in(inputs[0]), bytes_in(inputs[1]),
                                                bytes_in(inputs[2])};
  std::vector<T> out(inputs[0].size());
  std::string digest;
  for (const ops::Reduction& reduction :
       {ops::Reduction{.dtype = dtype, .divisor = 3, .postscale = 0.7},
        ops::Reduction{.dtype = dtype, .combine = ops::Combine::kProduct}}) {
    ops::cpu::reduce(reduction, sources, 0, bytes_in(out), out.size() * sizeof(T));
    digest = digest_of(out, digest);
  }
  return digest;
}

TEST(SameBitsOnEveryProcessor, Reductions) {
  EXPECT_EQ(digest_of_reductions<ops::cpu::Float16>(ops::DType::kFloat16), "6a7d7bacf6928a0a");
  EXPECT_EQ(digest_of_reductions<ops::cpu::BFloat16>(ops::DType::kBFloat16), "324109f30328be3c");
  EXPECT_EQ(digest_of_reductions<float>(ops::DType::kFloat32), "0ece3c10eff176a3");
  EXPECT_EQ(digest_of_reductions<double>(ops::DType::kFloat64), "4383400521fe70a8");
  EXPECT_EQ(digest_of_reductions<float>(ops::DType::kComplex64), "78e38a247a700b40");
  EXPECT_EQ(digest_of_reductions<double>(ops::DType::kComplex128), "754f58736a8398d8");
}

TEST(SameBitsOnEveryProcessor, Int8Compression) {
  Floats values = inexact_numbers<float>(4);
  Floats residual(values.size());
  const ops::cpu::Int8Source source{
      .data = bytes_in(values), .count = values.size(), .factor = 0.7F, .residual = residual.data()};
  std::vector<std::byte> first(ops::cpu::int8_size(values.size()));
  std::vector<std::byte> sum(first.size());
  ops::cpu::encode_int8(source, {}, first.data());
  const std::byte* cursor = first.data();
  ops::cpu::encode_int8(source, {&cursor, 1}, sum.data());
  cursor = sum.data();
  ASSERT_TRUE(ops::cpu::decode_int8(cursor, ops::DType::kFloat32, bytes_in(values), values.size()));
  EXPECT_EQ(digest_of(values, digest_of(residual)), "eca3482d99dbb88a");
}

TEST(SameBitsOnEveryProcessor, Adasum) {
  on_ranks(2, [](core::Runtime& runtime, int rank) {
    std::vector<double> values = inexact_numbers<double>(5 + rank);
    core::Collective collective;
    collective.op = core::ReduceOp::kAdasum;
    collective.inputs.push_back(
        {.data = bytes_in(values), .dtype = ops::DType::kFloat64, .shape = {std::ssize(values)}});
    perform(runtime, std::move(collective));
    EXPECT_EQ(digest_of(values), "0e872de6f8ed26ce");
  });
}

}  // namespace
}  // namespace hvd::test
