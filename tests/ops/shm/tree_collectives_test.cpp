#include <gtest/gtest.h>

#include <bit>
#include <cstring>

#include "ops/cpu/kernels.h"
#include "ops/shm/shm_backend.h"
#include "tests/support/random.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

using ops::Combine;
using ops::DType;
using ops::Reduction;
using ops::shm::ShmBackend;
using ByteVector = std::vector<std::byte>;

void on_many_backends(int size, const std::function<void(ShmBackend&, ops::shm::LocalPeers&, int)>& body) {
  on_hosts(size, [&](ops::shm::LocalPeers& host, int rank) {
    ShmBackend backend(host, ops::RankSet::range(0, size), 0);
    body(backend, host, rank);
  });
}

template <class T>
std::vector<T> allreduced(ShmBackend& backend, std::vector<T> values, const Reduction& reduction = {}) {
  auto* data = reinterpret_cast<std::byte*>(values.data());
  backend.allreduce(std::array{ops::Piece{data, data, values.size() * sizeof(T)}}, reduction);
  return values;
}

/// Floats whose sum depends on the order of its terms.
Floats terms_of(int rank, size_t length) {
  Floats terms(length);
  float* term = terms.data();
  for (uint32_t i = 0; i < length; ++i) {
    term[i] = static_cast<float>((i + 1) * (i + 7 * rank) * 2654435761U >> 8) / 1021 - 8000;
  }
  return terms;
}

/// As docs/torch.md has it: eight at a time in rank order, then those sums eight at a time, and so on.
Floats sum_in_eights(int size, size_t length) {
  std::vector<Floats> sums;
  sums.reserve(size);
  for (int rank = 0; rank < size; ++rank) sums.push_back(terms_of(rank, length));
  for (int span = 1; span < size; span *= 8) {
    for (int rank = 0; rank < size; rank += span) {
      float* sum = sums[rank - rank % (8 * span)].data();
      const float* term = sums[rank].data();
      for (size_t i = 0; sum != term && i < length; ++i) sum[i] += term[i];
    }
  }
  return sums[0];
}

ByteVector parcel_of(int from, int to, size_t size) {
  ByteVector parcel(size);
  for (size_t i = 0; i < size; ++i) parcel[i] = static_cast<std::byte>(from * 31 + to * 7 + i);
  return parcel;
}

void check_broadcast(ShmBackend& backend, int rank, int root, size_t size) {
  ByteVector data = parcel_of(rank, 0, size);
  backend.broadcast(std::array{ops::Piece{data.data(), data.data(), size}}, root);
  EXPECT_EQ(data, parcel_of(root, 0, size));
}

/// The parts have up to `most` bytes, and some have none.
void check_allgather(ShmBackend& backend, int rank, int size, size_t most) {
  const auto part = [&](int from) { return parcel_of(from, 0, from % 3 * most / 2); };
  std::vector<ByteVector> received(size);
  for (int peer = 0; peer < size; ++peer) received[peer].resize(part(peer).size());
  backend.allgather(part(rank), std::vector<ops::Bytes>(received.begin(), received.end()));
  for (int peer = 0; peer < size; ++peer) EXPECT_EQ(received[peer], part(peer)) << peer;
}

/// Only the last member sends a part of `most` bytes, so the others cannot tell how large the call is.
void check_alltoall(ShmBackend& backend, int rank, int size, size_t most) {
  const auto part = [&](int from, int to) {
    return parcel_of(from, to, from == size - 1 && to == 2 ? most : (from + to) % 5);
  };
  std::vector<ByteVector> sent(size);
  std::vector<ByteVector> received(size);
  for (int peer = 0; peer < size; ++peer) {
    sent[peer] = part(rank, peer);
    received[peer].resize(part(peer, rank).size());
  }
  backend.alltoall(std::vector<ops::ConstBytes>(sent.begin(), sent.end()),
                   std::vector<ops::Bytes>(received.begin(), received.end()));
  for (int peer = 0; peer < size; ++peer) EXPECT_EQ(received[peer], part(peer, rank)) << peer;
}

/// Member m gets the floats from `m * length` on.
Floats reducescattered(ShmBackend& backend, int rank, int size, size_t length) {
  const Floats terms = terms_of(rank, size * length);
  std::vector<ops::ConstBytes> in(size);
  for (int peer = 0; peer < size; ++peer) {
    in[peer] = std::as_bytes(std::span(terms).subspan(peer * length, length));
  }
  Floats out(length);
  backend.reducescatter(in, std::as_writable_bytes(std::span(out)), {});
  return out;
}

class ManyMembers : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Shm, ManyMembers, testing::Values(16, 32, 64, 128));

TEST_P(ManyMembers, NoMemberTurnsToMoreThanLogarithmicallyManyForASmallCall) {
  const int size = GetParam();
  const Floats sum = sum_in_eights(size, 4096);
  const auto part_of_sum = [&](int first, int length) {
    return Floats(sum.begin() + first, sum.begin() + first + length);
  };
  // To read a buffer takes up to four accesses, and to wake its reader one. Each factor of 8 adds 7 peers.
  const int bits = std::countr_zero(static_cast<unsigned>(size));
  const size_t one_tree = 5 * (7 * (bits / 3) + (1 << bits % 3) - 1);
  on_many_backends(size, [&](ShmBackend& backend, ops::shm::LocalPeers& host, int rank) {
    const auto expect_within = [&](size_t most, const char* name, const std::function<void()>& call) {
      const size_t before = host.peer_accesses();
      call();
      EXPECT_GT(host.peer_accesses(), before) << name;
      EXPECT_LE(host.peer_accesses() - before, most) << name;
    };
    expect_within(one_tree, "allreduce",
                  [&] { EXPECT_EQ(allreduced(backend, terms_of(rank, 1)), part_of_sum(0, 1)); });
    expect_within(2 * one_tree, "allreduce in shares",
                  [&] { EXPECT_EQ(allreduced(backend, terms_of(rank, sum.size())), sum); });
    expect_within(one_tree, "reducescatter",
                  [&] { EXPECT_EQ(reducescattered(backend, rank, size, 1), part_of_sum(rank, 1)); });
    expect_within(one_tree, "broadcast", [&] { check_broadcast(backend, rank, size - 3, 100); });
    expect_within(one_tree, "allgather", [&] { check_allgather(backend, rank, size, 8); });
    expect_within(2 * one_tree, "alltoall", [&] { check_alltoall(backend, rank, size, 8); });
  });
}

class RaggedTrees : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Shm, RaggedTrees, testing::Values(11, 17, 75));

TEST_P(RaggedTrees, SumsHaveTheSameBitsAtEverySize) {
  const int size = GetParam();
  const size_t largest = std::min(size * 1024, 65536);
  const Floats sum = sum_in_eights(size, largest + 1);
  on_many_backends(size, [&](ShmBackend& backend, ops::shm::LocalPeers&, int rank) {
    const Floats terms = terms_of(rank, sum.size());
    // Beside the sizes at which the payload leaves the header, is cut into shares, and leaves the tree.
    for (const size_t length : std::array<size_t, 7>{0, 12, 13, 1025, 2600, largest, largest + 1}) {
      const Floats got = allreduced(backend, Floats(terms.data(), terms.data() + length));
      EXPECT_TRUE(length == 0 || std::memcmp(got.data(), sum.data(), length * sizeof(float)) == 0) << length;
    }
    for (const size_t length : {3, 300}) {
      const float* own = &sum[rank * length];
      EXPECT_EQ(reducescattered(backend, rank, size, length), Floats(own, own + length)) << length;
    }
  });
}

TEST_P(RaggedTrees, CopiesArriveOnEitherSideOfTheTreesLimit) {
  const int size = GetParam();
  on_many_backends(size, [&](ShmBackend& backend, ops::shm::LocalPeers&, int rank) {
    for (const int bytes : {0, 48, 49, 8192, std::max(8192, size * 512) + 1}) {
      check_broadcast(backend, rank, (bytes + 5) % size, bytes);
    }
    for (const size_t most : {0, 2, size < 20 ? 4000 : 20}) check_allgather(backend, rank, size, most);
    for (const size_t most : {256, 257}) check_alltoall(backend, rank, size, most);
  });
}

/// Random bits for an integer. A float is a small whole number, so that no order of a sum rounds in float32,
/// although any order would in 16 bits.
ByteVector operand_of(int rank, DType dtype, Combine combine, size_t size) {
  Random random(rank);
  ByteVector bytes(size);
  const DType part = ops::real_part(dtype);
  for (size_t at = 0; at < size; at += ops::size_of(part)) {
    uint64_t bits = dtype == DType::kBool ? random.below(9) != 0 : random.bits();
    const auto value = static_cast<float>(combine == Combine::kProduct ? 1 + bits % 2 : bits % 251);
    if (part == DType::kFloat32) bits = std::bit_cast<uint32_t>(value);
    if (part == DType::kFloat64) bits = std::bit_cast<uint64_t>(double{value});
    if (!ops::is_integer(part) && ops::size_of(part) == 2) {
      ops::cpu::narrow(part, reinterpret_cast<const std::byte*>(&value), &bytes[at], 2);
    } else {
      std::memcpy(&bytes[at], &bits, ops::size_of(part));
    }
  }
  return bytes;
}

TEST(TreeCollectives, EveryReductionEqualsThatOfOneRankThatReadsAll) {
  constexpr int kSize = 11;
  constexpr size_t kBytes = 96;
  struct Case {
    Reduction reduction;
    std::vector<ByteVector> operands;
    ByteVector expected = ByteVector(kBytes);
  };
  std::vector<Case> cases;
  for (size_t index = 0; index < ops::kDTypes.size(); ++index) {
    const auto dtype = static_cast<DType>(index);
    const Combine other = ops::is_complex(dtype) ? Combine::kProduct : Combine::kMin;
    for (const Reduction reduction :
         {Reduction{dtype}, Reduction{dtype, Combine::kSum, 2, kSize}, Reduction{dtype, other, 1, 1, 0.5},
          Reduction{dtype, Combine::kSum, 1, 1, 0.03},
          Reduction{dtype, ops::is_integer(dtype) ? Combine::kBitXor : Combine::kProduct}}) {
      Case& entry = cases.emplace_back(Case{reduction});
      std::vector<ByteVector> scaled(kSize, ByteVector(kBytes));
      std::vector<const std::byte*> sources;
      for (int rank = 0; rank < kSize; ++rank) {
        entry.operands.push_back(operand_of(rank, dtype, reduction.combine, kBytes));
        ops::cpu::scale(dtype, entry.operands[rank].data(), scaled[rank].data(), kBytes, reduction.prescale);
        sources.push_back(scaled[rank].data());
      }
      ops::cpu::reduce(reduction, sources, 0, entry.expected.data(), kBytes);
    }
  }
  on_many_backends(kSize, [&](ShmBackend& backend, ops::shm::LocalPeers&, int rank) {
    for (size_t i = 0; i < cases.size(); ++i) {
      // In one share, in several, and for sums of 16-bit floats beyond the tree.
      const bool is_half = ops::size_of(ops::real_part(cases[i].reduction.dtype)) == 2 && i % 5 == 1;
      for (const int copies : {1, is_half ? 500 : 90}) {
        ByteVector operand(copies * kBytes);
        ByteVector expected(operand.size());
        for (size_t at = 0; at < operand.size(); at += kBytes) {
          std::memcpy(&operand[at], cases[i].operands[rank].data(), kBytes);
          std::memcpy(&expected[at], cases[i].expected.data(), kBytes);
        }
        EXPECT_TRUE(allreduced(backend, operand, cases[i].reduction) == expected) << i << " " << copies;
      }
    }
  });
}

}  // namespace
}  // namespace hvd::test
