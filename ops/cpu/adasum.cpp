#include "ops/cpu/adasum.h"

#include <array>
#include <map>
#include <utility>

#include "ops/cpu/half.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/piece_stream.h"

namespace hvd::ops::cpu {
namespace {

/// Smaller pieces travel together, through a buffer of at most this size.
constexpr size_t kAdasumBatchBytes = size_t{4} << 20;
/// A squared norm below this counts as zero. It is the root of the smallest normal double.
constexpr double kNegligibleNorm = 0x1p-511;

/// The dot products of two tensors, or of a share of each.
struct Products {
  double ab = 0;
  double aa = 0;
  double bb = 0;

  /// The factor for the tensor with that squared norm.
  double factor(double norm) const { return norm < kNegligibleNorm ? 1.0 : 1.0 - ab / (2.0 * norm); }
};

template <class T>
using Widened = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
double as_double(T value) {
  return static_cast<Widened<T>>(value);
}

template <class T>
Products products_of(std::span<const T> a, const T* b) {
  // Independent sums, since each addition would otherwise wait for the one before.
  constexpr size_t kLanes = 4;
  std::array<double, kLanes> ab{};
  std::array<double, kLanes> aa{};
  std::array<double, kLanes> bb{};
  const auto add = [&](size_t index, size_t lane) {
    const double x = as_double(a[index]);
    const double y = as_double(b[index]);
    ab[lane] += x * y;
    aa[lane] += x * x;
    bb[lane] += y * y;
  };
  size_t done = 0;
  for (; done + kLanes <= a.size(); done += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) add(done + lane, lane);
  }
  for (; done < a.size(); ++done) add(done, 0);
  Products total;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    total = {total.ab + ab[lane], total.aa + aa[lane], total.bb + bb[lane]};
  }
  return total;
}

/// `a` becomes a ⊕ b, given the products of the whole tensors.
template <class T>
void blend(std::span<T> a, const T* b, const Products& whole) {
  const double of_a = whole.factor(whole.aa);
  const double of_b = whole.factor(whole.bb);
  for (size_t i = 0; i < a.size(); ++i) {
    a[i] = T(static_cast<Widened<T>>(of_a * as_double(a[i]) + of_b * as_double(b[i])));
  }
}

/// Each member receives one share of every member's pieces, combines those, and sends the result to all. Only
/// the dot products are summed over all shares. Each piece is divided on its own, so its bits do not depend
/// on which pieces it was fused with.
class AdasumBackend final : public Backend {
 public:
  AdasumBackend(Backend& inner, int members, int self, int team)
      : inner_(inner), members_(members), self_(self), team_(team) {}

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override {
    if (!pieces.empty() && teams_.empty()) form_teams();
    while (!pieces.empty()) {
      size_t count = 1;
      size_t size = pieces[0].size;
      while (count < pieces.size() && size + pieces[count].size <= kAdasumBatchBytes) {
        size += pieces[count++].size;
      }
      if (size > 0) reduce_batch(pieces.first(count), size, reduction);
      pieces = pieces.subspan(count);
    }
  }

  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override {
    inner_.reducescatter(in, out, reduction);
  }
  void allgather(ConstBytes in, std::span<const Bytes> out) override { inner_.allgather(in, out); }
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    inner_.alltoall(in, out);
  }
  void broadcast(std::span<const Piece> pieces, int root) override { inner_.broadcast(pieces, root); }

 private:
  std::vector<Bytes> equal_parts(std::byte* data, size_t size) const {
    std::vector<Bytes> parts;
    parts.reserve(members_);
    for (size_t member = 0; member < members_; ++member) parts.emplace_back(data + member * size, size);
    return parts;
  }

  void form_teams() {
    std::vector<int> teams(members_);
    inner_.allgather(std::as_bytes(std::span(&team_, 1)),
                     equal_parts(reinterpret_cast<std::byte*>(teams.data()), sizeof(int)));
    for (size_t member = 0; member < members_; ++member) teams_[teams[member]].push_back(member);
  }

  Extent share_of(const Piece& piece, size_t member) const {
    return Extent{0, piece.size}.share(member, members_);
  }

  void reduce_batch(std::span<const Piece> pieces, size_t size, const Reduction& reduction) {
    // A lone piece is in the order of its shares already.
    const Buffer packing = pieces.size() > 1 ? Buffer(size) : Buffer();
    std::byte* end = pieces.size() > 1 ? packing.data() : pieces[0].out;
    std::vector<Bytes> packed;
    for (size_t member = 0; member < members_; ++member) {
      std::byte* const start = end;
      for (const Piece& piece : pieces) {
        const Extent share = share_of(piece, member);
        scale(reduction.dtype, piece.in + share.offset, end, share.size, reduction.prescale);
        end += share.size;
      }
      packed.emplace_back(start, end);
    }

    const Buffer workspace(members_ * packed[self_].size());
    const std::vector<Bytes> received = equal_parts(workspace.data(), packed[self_].size());
    inner_.alltoall_uniform(std::vector<ConstBytes>(packed.begin(), packed.end()), received);
    const Bytes result = combine(pieces, average_teams(received, reduction.dtype), reduction.dtype);
    scale(reduction.dtype, result.data(), result.data(), result.size(), reduction.postscale);
    inner_.allgather(result, packed);

    const std::byte* next = packed[0].data();
    for (size_t member = 0; member < members_; ++member) {
      for (const Piece& piece : pieces) {
        const Extent share = share_of(piece, member);
        copy(std::exchange(next, next + share.size), piece.out + share.offset, share.size);
      }
    }
  }

  std::vector<Bytes> average_teams(std::span<const Bytes> received, DType dtype) const {
    std::vector<Bytes> averages;
    for (const auto& [number, team] : teams_) {
      const Bytes average = averages.emplace_back(received[team[0]]);
      if (team.size() == 1 || average.empty()) continue;
      std::vector<const std::byte*> sources;
      for (const size_t member : team) sources.push_back(received[member].data());
      reduce({.dtype = dtype, .divisor = static_cast<int>(team.size())}, sources, 0, average.data(),
             average.size());
    }
    return averages;
  }

  /// Leaves the result in the first operand.
  Bytes combine(std::span<const Piece> pieces, std::span<const Bytes> operands, DType dtype) {
    for (size_t distance = 1; distance < operands.size(); distance *= 2) {
      switch (real_part(dtype)) {
        case DType::kFloat16: combine_level<Float16>(pieces, operands, distance); break;
        case DType::kBFloat16: combine_level<BFloat16>(pieces, operands, distance); break;
        case DType::kFloat32: combine_level<float>(pieces, operands, distance); break;
        default: combine_level<double>(pieces, operands, distance);
      }
    }
    return operands[0];
  }

  /// One level of the tree: operands that are `distance` apart combine, into the first of each pair.
  template <class T>
  void combine_level(std::span<const Piece> pieces, std::span<const Bytes> operands, size_t distance) {
    std::vector<std::pair<std::span<T>, const T*>> pairs;
    for (size_t first = 0; first + distance < operands.size(); first += 2 * distance) {
      auto* a = reinterpret_cast<T*>(operands[first].data());
      const auto* b = reinterpret_cast<const T*>(operands[first + distance].data());
      for (const Piece& piece : pieces) {
        const size_t count = share_of(piece, self_).size / sizeof(T);
        pairs.emplace_back(std::span(a, count), b);
        a += count;
        b += count;
      }
    }
    std::vector<Products> products;
    products.reserve(pairs.size());
    for (const auto& [a, b] : pairs) products.push_back(products_of<T>(a, b));
    const Bytes sums = std::as_writable_bytes(std::span(products));
    inner_.allreduce(std::array{Piece{sums.data(), sums.data(), sums.size()}}, {.dtype = DType::kFloat64});
    for (size_t i = 0; i < pairs.size(); ++i) blend(pairs[i].first, pairs[i].second, products[i]);
  }

  Backend& inner_;
  size_t members_;
  size_t self_;
  int team_;
  std::map<int, std::vector<size_t>> teams_;
};

}  // namespace

std::unique_ptr<Backend> make_adasum_backend(Backend& inner, int members, int self, int team) {
  return std::make_unique<AdasumBackend>(inner, members, self, team);
}

}  // namespace hvd::ops::cpu
