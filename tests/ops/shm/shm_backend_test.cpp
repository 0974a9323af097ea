#include "ops/shm/shm_backend.h"

#include <gtest/gtest.h>

#include <cstring>
#include <numeric>

#include "tests/support/random.h"
#include "tests/support/ranks.h"

namespace hvd::test {
namespace {

using ops::Bytes;
using ops::ConstBytes;
using ops::Piece;
using ops::RankSet;
using ops::shm::LocalPeers;
using ops::shm::ShmBackend;
using FloatSpan = std::span<const float>;

/// In floats: more chunks than there are staging buffers.
constexpr size_t kLongest = 600'001;
/// In floats: empty, tiny, and beside the sizes at which the algorithm or the number of chunks changes.
constexpr std::array<size_t, 13> kLengths{0,     1,     17,    2048, 2049,  16383,   16384,
                                          16385, 65536, 65537, 0,    98305, kLongest};

/// Floats whose sum depends on the order of its terms. Each rank's data starts elsewhere among them.
FloatSpan data_of(int rank, size_t length, size_t offset = 0) {
  static const Floats kPool = [] {
    Floats values(kLongest + 1000);
    float* value = values.data();
    for (uint32_t i = 0, end = values.size(); i < end; ++i) {
      value[i] = static_cast<float>(i * i * 2654435761U >> 8) / 1021 - 8000;
    }
    return values;
  }();
  return FloatSpan(kPool).subspan(offset + static_cast<size_t>(rank) * 101, length);
}

Floats sum_in_rank_order(const RankSet& ranks, size_t length = kLongest) {
  Floats sum(length);
  ranks.for_each([&, total = sum.data()](int rank) {
    const float* term = data_of(rank, length).data();
    for (size_t i = 0; i < length; ++i) total[i] += term[i];
  });
  return sum;
}

bool same_bits(FloatSpan a, FloatSpan b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size_bytes()) == 0);
}

Bytes bytes_of(Floats& values) { return std::as_writable_bytes(std::span(values)); }
Piece piece_of(FloatSpan in, Floats& out) {
  return {std::as_bytes(in).data(), bytes_of(out).data(), in.size_bytes()};
}

struct Crew {
  int ranks;
  int threads;
};

class Collectives : public testing::TestWithParam<Crew> {
 protected:
  static int size() { return GetParam().ranks; }
  static RankSet all() { return RankSet::range(0, size()); }

  static void on_backends(const std::function<void(ShmBackend&, int)>& body) {
    ASSERT_EQ(GetParam().threads > 1 ? ops::cpu::Workers::unavailable() : "", "");
    const auto with_backend = [&](LocalPeers& host, int rank) {
      EXPECT_EQ(host.threads(), GetParam().threads);
      ShmBackend backend(host, all(), 0);
      body(backend, rank);
    };
    on_hosts(size(), with_backend, GetParam().threads);
  }

  /// Every rank has another length in each round, and in round 0 all have none.
  static size_t uneven_length(size_t round, int rank) {
    return kLengths[round * (rank + 1) % kLengths.size()] / (size() - 1);
  }
};

// Nine ranks use the tree, whose order of sums is still rank order at that size.
INSTANTIATE_TEST_SUITE_P(
    Shm, Collectives, testing::Values(Crew{2, 1}, Crew{3, 1}, Crew{8, 1}, Crew{9, 1}, Crew{2, 2}, Crew{3, 2}),
    [](const auto& crew) { return cat(crew.param.ranks, "Ranks", crew.param.threads, "Threads"); });

TEST_P(Collectives, AllreduceSumsInRankOrder) {
  const Floats sum = sum_in_rank_order(all());
  on_backends([&](ShmBackend& backend, int rank) {
    for (const size_t length : kLengths) {
      const FloatSpan in = data_of(rank, length);
      Floats out(in.begin(), in.end());
      const Piece piece = piece_of(rank % 2 == 0 ? FloatSpan(out) : in, out);
      backend.allreduce({&piece, 1}, {});
      EXPECT_TRUE(same_bits(out, FloatSpan(sum).first(length))) << length;
    }
  });
}

TEST_P(Collectives, FusedPiecesGetTheSameBitsAndAreScaled) {
  const std::vector<size_t> lengths{0, 3, 70'001, 0, 0, 1, 16'384, 100'003, 5, 0};
  Floats expected = sum_in_rank_order(all(), 100'003);
  for (float& value : expected) value = value * 4 / static_cast<float>(size()) * 0.5F;
  on_backends([&](ShmBackend& backend, int rank) {
    std::vector<Floats> outs(lengths.begin(), lengths.end());
    std::vector<Piece> pieces;
    pieces.reserve(outs.size());
    for (Floats& out : outs) pieces.push_back(piece_of(data_of(rank, out.size()), out));
    backend.allreduce({}, {});
    backend.allreduce(pieces, {.prescale = 4, .divisor = size(), .postscale = 0.5});
    for (const Floats& out : outs)
      EXPECT_TRUE(same_bits(out, FloatSpan(expected).first(out.size()))) << out.size();
  });
}

TEST_P(Collectives, BroadcastsFromEveryRoot) {
  on_backends([&](ShmBackend& backend, int rank) {
    for (size_t round = 0; round < kLengths.size(); ++round) {
      const int root = static_cast<int>(round) % size();
      Floats head(round % 3);
      Floats rest(kLengths[round]);
      backend.broadcast(std::array{piece_of(data_of(rank, head.size(), 7), head),
                                   piece_of(data_of(rank, rest.size()), rest)},
                        root);
      EXPECT_TRUE(same_bits(head, data_of(root, head.size(), 7))) << round;
      EXPECT_TRUE(same_bits(rest, data_of(root, rest.size()))) << round;
    }
  });
}

TEST_P(Collectives, AllgathersUnevenLengths) {
  on_backends([&](ShmBackend& backend, int rank) {
    for (size_t round = 0; round < kLengths.size(); ++round) {
      std::vector<Floats> received(size());
      std::vector<Bytes> out(size());
      for (int peer = 0; peer < size(); ++peer)
        out[peer] = bytes_of(received[peer] = Floats(uneven_length(round, peer)));
      backend.allgather(std::as_bytes(data_of(rank, uneven_length(round, rank))), out);
      for (int peer = 0; peer < size(); ++peer) {
        EXPECT_TRUE(same_bits(received[peer], data_of(peer, received[peer].size()))) << round << " " << peer;
      }
    }
  });
}

TEST_P(Collectives, AlltoallsUnevenLengths) {
  on_backends([&](ShmBackend& backend, int rank) {
    for (size_t round = 0; round < kLengths.size(); round += 2) {
      const auto parcel = [&](int from, int to) {
        return data_of(from, uneven_length(round, from * 3 + to), to);
      };
      std::vector<Floats> received(size());
      std::vector<ConstBytes> in(size());
      std::vector<Bytes> out(size());
      for (int peer = 0; peer < size(); ++peer) {
        in[peer] = std::as_bytes(parcel(rank, peer));
        out[peer] = bytes_of(received[peer] = Floats(parcel(peer, rank).size()));
      }
      backend.alltoall(in, out);
      for (int peer = 0; peer < size(); ++peer)
        EXPECT_TRUE(same_bits(received[peer], parcel(peer, rank))) << round << " " << peer;
    }
  });
}

TEST(ShmBackend, GathersResultsLargeEnoughForStreamingStores) {
  for (const int ranks : {2, 3}) {
    // An odd length, so that the parts start at different places in a cache line.
    const size_t length = (size_t{4} << 20) / ranks + 3;
    Floats whole(length * ranks);
    std::iota(whole.begin(), whole.end(), 1.0F);
    on_hosts(ranks, [&](LocalPeers& host, int rank) {
      ShmBackend backend(host, RankSet::range(0, ranks), 0);
      const ConstBytes own = std::as_bytes(FloatSpan(whole).subspan(rank * length, length));
      for (const bool is_alltoall : {false, true}) {
        Floats received(whole.size());
        std::vector<Bytes> out(ranks);
        for (int peer = 0; peer < ranks; ++peer)
          out[peer] = bytes_of(received).subspan(peer * own.size(), own.size());
        is_alltoall ? backend.alltoall(std::vector(ranks, own), out) : backend.allgather(own, out);
        EXPECT_TRUE(same_bits(received, whole)) << ranks << " " << is_alltoall;
      }
    });
  }
}

TEST(Pair, SwapsLargePartsWhicheverIsLongest) {
  on_hosts(2, [](LocalPeers& host, int rank) {
    ShmBackend backend(host, RankSet::range(0, 2), 0);
    std::array<size_t, 4> order{8192, 32769, 98305, 300'001};
    do {
      const auto parcel = [&](int from, int to) { return data_of(from, order[2 * from + to], to); };
      Floats first(parcel(0, rank).size());
      Floats second(parcel(1, rank).size());
      backend.alltoall(std::array{std::as_bytes(parcel(rank, 0)), std::as_bytes(parcel(rank, 1))},
                       std::array{bytes_of(first), bytes_of(second)});
      EXPECT_TRUE(same_bits(first, parcel(0, rank)) && same_bits(second, parcel(1, rank)));
      first.resize(parcel(0, 0).size());
      second.resize(parcel(1, 0).size());
      backend.allgather(std::as_bytes(parcel(rank, 0)), std::array{bytes_of(first), bytes_of(second)});
      EXPECT_TRUE(same_bits(first, parcel(0, 0)) && same_bits(second, parcel(1, 0)));
    } while (std::ranges::next_permutation(order).found);
  });
}

// This is how the core runs a send.
TEST(Pair, PassesPartsOneWay) {
  on_hosts(2, [](LocalPeers& host, int rank) {
    ShmBackend backend(host, RankSet::range(0, 2), -1);
    for (const int sender : {0, 1}) {
      for (const size_t length : kLengths) {
        Floats received(rank == sender ? 0 : length);
        std::array<ConstBytes, 2> in;
        std::array<Bytes, 2> out;
        if (rank == sender) in[1 - rank] = std::as_bytes(data_of(sender, length));
        out[1 - rank] = bytes_of(received);
        backend.alltoall(in, out);
        EXPECT_TRUE(same_bits(received, data_of(sender, received.size()))) << length;
      }
    }
  });
}

TEST_P(Collectives, ReducescattersUnevenLengths) {
  const Floats sum = sum_in_rank_order(all(), kLongest / (size() - 1) + size());
  on_backends([&](ShmBackend& backend, int rank) {
    for (size_t round = 0; round < kLengths.size(); round += 2) {
      std::vector<ConstBytes> in(size());
      for (int peer = 0; peer < size(); ++peer)
        in[peer] = std::as_bytes(data_of(rank, uneven_length(round, peer), peer));
      Floats out(uneven_length(round, rank));
      backend.reducescatter(in, bytes_of(out), {});
      EXPECT_TRUE(same_bits(out, FloatSpan(sum).subspan(rank, out.size()))) << round;
    }
  });
}

TEST_P(Collectives, ReducescattersInPlaceAndScaled) {
  Floats expected = sum_in_rank_order(all(), 100'000 + size());
  for (float& value : expected) value = value * 4 / static_cast<float>(size());
  on_backends([&](ShmBackend& backend, int rank) {
    for (const size_t length : {5, 8192, 100'000}) {
      std::vector<ConstBytes> in(size());
      const auto length_for = [&](int peer) { return length == 8192 || peer > 0 ? length : length / 3; };
      for (int peer = 0; peer < size(); ++peer)
        in[peer] = std::as_bytes(data_of(rank, length_for(peer), peer));
      const FloatSpan own = data_of(rank, length_for(rank), rank);
      Floats out(own.begin(), own.end());
      if (rank % 2 == 0) in[rank] = bytes_of(out);
      backend.reducescatter(in, bytes_of(out), {.prescale = 4, .divisor = size()});
      EXPECT_TRUE(same_bits(out, FloatSpan(expected).subspan(rank, out.size()))) << length;
    }
  });
}

// This is how the core runs reduce, gather and scatter.
TEST_P(Collectives, OnlyTheRootsPartsNeedData) {
  constexpr size_t kLength = 70'001;
  const Floats sum = sum_in_rank_order(all(), kLength);
  on_backends([&](ShmBackend& backend, int rank) {
    for (const int root : {0, size() - 1}) {
      const FloatSpan own = data_of(rank, kLength);
      std::vector<Floats> gathered(size(), Floats(rank == root ? kLength : 0));
      std::vector<Bytes> of_each(size());
      std::ranges::transform(gathered, of_each.begin(), bytes_of);
      Floats values(own.begin(), own.end());
      std::vector<ConstBytes> to_root(size());
      to_root[root] = bytes_of(values);
      backend.alltoall(to_root, of_each);
      backend.reducescatter(to_root, rank == root ? bytes_of(values) : Bytes(), {});
      EXPECT_TRUE(same_bits(values, rank == root ? sum : own));

      std::vector<Bytes> from_root(size());
      Floats scattered(kLength);
      from_root[root] = rank == root ? of_each[root] : bytes_of(scattered);
      backend.alltoall(std::vector<ConstBytes>(of_each.begin(), of_each.end()), from_root);
      EXPECT_TRUE(same_bits(rank == root ? gathered[root] : scattered, own));
    }
  });
}

TEST(ShmBackend, OverlappingSetsShareTheStagingBuffers) {
  const std::vector<RankSet> sets{{0, 1, 2, 3}, {0, 1}, {1, 2, 3}, {0, 3}};
  std::vector<Floats> sums(sets.size());
  for (size_t id = 0; id < sets.size(); ++id) sums[id] = sum_in_rank_order(sets[id], 65'537);
  on_hosts(4, [&](LocalPeers& host, int rank) {
    std::vector<std::optional<ShmBackend>> backends(sets.size());
    Random random(1);
    for (int round = 0; round < 300; ++round) {
      const int id = random.below(sets.size());
      Floats out(kLengths[random.below(round % 8 == 0 ? 10 : 5)]);
      const int root = random.below(2) == 0 ? -1 : random.below(sets[id].size());
      if (!sets[id].contains(rank)) continue;
      if (!backends[id]) backends[id].emplace(host, sets[id], 1 - id);  // An id may be negative.
      const Piece piece = piece_of(data_of(rank, out.size()), out);
      if (root < 0) {
        backends[id]->allreduce({&piece, 1}, {});
        EXPECT_TRUE(same_bits(out, FloatSpan(sums[id]).first(out.size()))) << round;
      } else {
        backends[id]->broadcast({&piece, 1}, root);
        EXPECT_TRUE(same_bits(out, data_of(sets[id].to_vector()[root], out.size()))) << round;
      }
    }
  });
}

}  // namespace
}  // namespace hvd::test
