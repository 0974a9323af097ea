#include "ops/cuda/packing_backend.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "ops/cpu/piece_stream.h"
#include "ops/cuda/allocation.h"
#include "ops/cuda/convert.h"

namespace hvd::ops::cuda {
namespace {

/// From this size on, a piece's own collective costs less than two more passes over it.
constexpr size_t kLargePiece = size_t{4} << 20;
/// More small pieces than this are packed in several rounds.
constexpr size_t kBufferLimit = size_t{128} << 20;

/// How values get into the form in which they travel, and back.
struct Packing {
  Conversion pack;
  Conversion unpack;

  bool keeps_type() const { return pack.from == pack.to; }
  size_t count_in(size_t size) const { return size / size_of(pack.from); }
  size_t packed_size(size_t size) const { return count_in(size) * size_of(pack.to); }
};

DType wire_dtype(const Reduction& reduction) {
  const DType dtype = reduction.dtype;
  if (is_complex(dtype) || is_bitwise(reduction.combine)) return dtype;
  if (!is_integer(dtype)) {
    if (reduction.compression == Compression::kNone) return dtype;
    return reduction.compression == Compression::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  }
  if (dtype == DType::kBool || size_of(dtype) == 2) return DType::kInt32;
  // A sum may wrap around, but not before it is scaled.
  const bool is_scaled = reduction.divisor != 1 || reduction.postscale != 1.0;
  if (!is_scaled || size_of(dtype) == 8) return dtype;
  return size_of(dtype) == 1 ? DType::kInt32 : DType::kInt64;
}

/// Whether the division of a float32 average is left to the inner backend, for data that no kernel would
/// otherwise pass over. NCCL multiplies each term by the reciprocal, which is exact only for a power of two.
/// So with other divisors, small data keeps the true division, whose pass costs next to nothing.
///
/// All members must come to the same answer, so the prescale, which may differ, has no say.
bool averages_inside(const Reduction& reduction, size_t size) {
  return real_part(wire_dtype(reduction)) == DType::kFloat32 && reduction.postscale == 1.0 &&
         (size >= kLargePiece || std::has_single_bit(static_cast<unsigned>(reduction.divisor)));
}

/// The inner backend's part. It scales only if no dtype could hold its sum.
Reduction inner_reduction(const Reduction& reduction, bool averages) {
  Reduction inner{.dtype = wire_dtype(reduction), .combine = reduction.combine};
  if (averages || needs_128_bits(reduction)) {
    inner.divisor = reduction.divisor;
    inner.postscale = reduction.postscale;
  }
  return inner;
}

/// Does what `inner` leaves undone.
Packing packing_for(const Reduction& reduction, const Reduction& inner) {
  const Scalar own = scalar_of(reduction.dtype);
  const Scalar packed = scalar_of(inner.dtype);
  if (inner.divisor == reduction.divisor && inner.postscale == reduction.postscale) {
    return {.pack = {.from = own, .to = packed, .factor = reduction.prescale},
            .unpack = {.from = packed, .to = own}};
  }
  // A float16 sum can overflow where the average would not. Dividing by a power of two first costs no bits.
  const double headroom =
      packed == Scalar::kFloat16 ? std::bit_ceil(static_cast<unsigned>(reduction.divisor)) : 1;
  return {
      .pack = {.from = own, .to = packed, .factor = reduction.prescale / headroom},
      .unpack = {
          .from = packed, .to = own, .divisor = reduction.divisor / headroom, .factor = reduction.postscale}};
}

/// Whether a piece that keeps its type is reduced where it lies.
bool is_direct(const Piece& piece, std::span<const Piece> all) {
  return piece.size >= kLargePiece || all.size() == 1;
}

/// Where the next piece goes in a buffer that holds `size` bytes, so that the kernels can move whole vectors.
size_t next_slot(size_t size) { return (size + kVectorSize - 1) / kVectorSize * kVectorSize; }

Packing packing_as_bits(std::span<const Piece> pieces) {
  size_t multiple = 0;
  for (const Piece& piece : pieces) {
    multiple |= piece.size | reinterpret_cast<uintptr_t>(piece.in) | reinterpret_cast<uintptr_t>(piece.out);
  }
  const Conversion copy{.from = widest_unit(multiple), .to = widest_unit(multiple)};
  return {copy, copy};
}

/// NCCL takes parts of one size as a single block. A member whose parts lie apart must make such a block, and
/// not other calls: the other members do not know where its parts lie.
template <class Parts>
bool needs_joining(const Parts& parts) {
  const auto has_gap = [](const auto& part, const auto& next) {
    return part.data() + part.size() != next.data();
  };
  return are_even(parts) && !parts[0].empty() && std::ranges::adjacent_find(parts, has_gap) != parts.end();
}

class PackingBackend final : public Backend {
 public:
  PackingBackend(SharedGpu gpu, std::unique_ptr<Backend> inner)
      : gpu_(std::move(gpu)), inner_(std::move(inner)) {}

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override {
    // Unpacking divides for free, and NCCL can leave a plain sum to the NVLink switch.
    const bool averages = std::ranges::any_of(pieces, [&](const Piece& piece) {
      return is_direct(piece, pieces) && averages_inside(reduction, piece.size);
    });
    const Reduction plain = inner_reduction(reduction, averages);
    fuse(pieces, packing_for(reduction, plain),
         [&](std::span<const Piece> flat) { inner_->allreduce(flat, plain); });
  }

  void broadcast(std::span<const Piece> pieces, int root) override {
    fuse(pieces, packing_as_bits(pieces),
         [&](std::span<const Piece> flat) { inner_->broadcast(flat, root); });
  }

  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override {
    size_t total = 0;
    for (const ConstBytes part : in) total += part.size();
    const Reduction plain = inner_reduction(reduction, averages_inside(reduction, total));
    const Packing packing = packing_for(reduction, plain);
    std::optional<Allocation> packed;
    std::vector<ConstBytes> parts(in.begin(), in.end());
    if (!is_plain_copy(packing.pack) || needs_joining(in)) {
      std::byte* next = packed.emplace(gpu_, packing.packed_size(total)).data();
      ConvertBatch pack(packing.pack);
      for (ConstBytes& part : parts) {
        pack.add(part.data(), next, packing.count_in(part.size()));
        part = {next, packing.packed_size(part.size())};
        next += part.size();
      }
      pack.launch(gpu_);
    }
    std::optional<Allocation> widened;
    const size_t size = packing.packed_size(out.size());
    std::byte* reduced = packing.keeps_type() ? out.data() : widened.emplace(gpu_, size).data();
    inner_->reducescatter(parts, {reduced, size}, plain);
    if (!is_plain_copy(packing.unpack))
      convert(gpu_, packing.unpack, reduced, out.data(), packing.count_in(out.size()));
  }

  void allgather(ConstBytes in, std::span<const Bytes> out) override {
    if (!needs_joining(out)) return inner_->allgather(in, out);
    const Allocation block(gpu_, in.size() * out.size());
    std::vector<Bytes> parts;
    std::vector<Piece> copies;
    for (const Bytes part : out) {
      const Bytes joined = parts.emplace_back(block.data() + copies.size() * part.size(), part.size());
      copies.push_back({joined.data(), part.data(), part.size()});
    }
    inner_->allgather(in, parts);
    const Packing packing = packing_as_bits(copies);
    ConvertBatch unpack(packing.unpack);
    for (const Piece& copy : copies) unpack.add(copy.in, copy.out, packing.count_in(copy.size));
    unpack.launch(gpu_);
  }

  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    inner_->alltoall(in, out);
  }

 private:
  /// One pack, one collective and one unpack.
  struct Round {
    std::vector<Piece> packed;
    std::vector<Piece> direct;
    size_t buffer_size = 0;
  };

  /// The rounds follow from sizes and dtypes alone, so all members plan the same.
  template <class Carry>
  void fuse(std::span<const Piece> pieces, const Packing& packing, const Carry& carry) {
    Round round;
    for (const Piece& piece : pieces) {
      if (piece.size == 0) continue;
      if (packing.keeps_type() && is_direct(piece, pieces)) {
        round.direct.push_back(piece);
        continue;
      }
      const size_t size = packing.packed_size(piece.size);
      if (round.buffer_size + size > kBufferLimit) run(std::exchange(round, {}), packing, carry);
      round.packed.push_back(piece);
      round.buffer_size = next_slot(round.buffer_size) + size;
    }
    run(round, packing, carry);
  }

  template <class Carry>
  void run(const Round& round, const Packing& packing, const Carry& carry) {
    ConvertBatch pack(packing.pack);
    ConvertBatch unpack(packing.unpack);
    std::vector<Piece> flat;
    std::optional<Allocation> buffer;
    if (!round.packed.empty()) {
      std::byte* start = buffer.emplace(gpu_, round.buffer_size).data();
      flat.push_back({start, start, round.buffer_size});  // The gaps travel too, and nobody reads them.
      size_t offset = 0;
      for (const Piece& piece : round.packed) {
        pack.add(piece.in, start + offset, packing.count_in(piece.size));
        unpack.add(start + offset, piece.out, packing.count_in(piece.size));
        offset = next_slot(offset + packing.packed_size(piece.size));
      }
    }
    for (const Piece& piece : round.direct) {
      const bool prescales = !is_plain_copy(packing.pack);
      if (prescales) pack.add(piece.in, piece.out, packing.count_in(piece.size));
      flat.push_back({prescales ? piece.out : piece.in, piece.out, piece.size});
      if (!is_plain_copy(packing.unpack)) unpack.add(piece.out, piece.out, packing.count_in(piece.size));
    }
    if (flat.empty()) return;
    pack.launch(gpu_);
    carry(flat);
    unpack.launch(gpu_);
  }

  SharedGpu gpu_;
  std::unique_ptr<Backend> inner_;
};

}  // namespace

std::unique_ptr<Backend> make_packing_backend(SharedGpu gpu, std::unique_ptr<Backend> inner) {
  return std::make_unique<PackingBackend>(std::move(gpu), std::move(inner));
}

}  // namespace hvd::ops::cuda
