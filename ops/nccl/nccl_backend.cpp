#include "ops/nccl/nccl_backend.h"

#include "ops/cpu/piece_stream.h"

namespace hvd::ops::nccl {
namespace {

Type type_of(DType dtype) {
  switch (real_part(dtype)) {
    case DType::kInt8: return Type::kInt8;
    case DType::kUInt8: return Type::kUInt8;
    case DType::kInt32: return Type::kInt32;
    case DType::kUInt32: return Type::kUInt32;
    case DType::kInt64: return Type::kInt64;
    case DType::kUInt64: return Type::kUInt64;
    case DType::kFloat16: return Type::kFloat16;
    case DType::kBFloat16: return Type::kBFloat16;
    case DType::kFloat32: return Type::kFloat32;
    case DType::kFloat64: return Type::kFloat64;
    default: fail(ErrorCode::kUnsupported, "NCCL cannot reduce ", name_of(dtype));
  }
}

Op op_of(const Reduction& reduction) {
  switch (reduction.combine) {
    case Combine::kMin: return Op::kMin;
    case Combine::kMax: return Op::kMax;
    case Combine::kProduct: return Op::kProduct;
    default: return reduction.divisor == 1 ? Op::kSum : Op::kAverage;
  }
}

size_t count_in(size_t size, DType dtype) { return size / size_of(real_part(dtype)); }

bool is_beyond_nccl(const Reduction& reduction) {
  return needs_128_bits(reduction) || is_bitwise(reduction.combine) ||
         (is_complex(reduction.dtype) && reduction.combine == Combine::kProduct);
}

class NcclBackend final : public Backend {
 public:
  NcclBackend(Communicator& communicator, std::unique_ptr<Backend> fallback)
      : nccl_(communicator), api_(communicator.api()), fallback_(std::move(fallback)) {}

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override {
    if (is_beyond_nccl(reduction)) return fallback_->allreduce(pieces, reduction);
    nccl_.group([&] {
      for (const Piece& piece : pieces) {
        nccl_.queue(api_.allreduce, piece.in, piece.out, count_in(piece.size, reduction.dtype),
                    type_of(reduction.dtype), op_of(reduction));
      }
    });
  }

  void broadcast(std::span<const Piece> pieces, int root) override {
    nccl_.group([&] {
      for (const Piece& piece : pieces) {
        nccl_.queue(api_.broadcast, piece.in, piece.out, piece.size, Type::kUInt8, root);
      }
    });
  }

  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override {
    if (is_beyond_nccl(reduction)) return fallback_->reducescatter(in, out, reduction);
    const Type type = type_of(reduction.dtype);
    const Op op = op_of(reduction);
    nccl_.group([&] {
      if (are_even(in) && !out.empty()) {
        return nccl_.queue(api_.reducescatter, in[0].data(), out.data(),
                           count_in(out.size(), reduction.dtype), type, op);
      }
      for (int member = 0; member < nccl_.size(); ++member) {
        if (in[member].empty()) continue;
        nccl_.queue(api_.reduce, in[member].data(), member == nccl_.position() ? out.data() : nullptr,
                    count_in(in[member].size(), reduction.dtype), type, op, member);
      }
    });
  }

  void allgather(ConstBytes in, std::span<const Bytes> out) override {
    if (in.empty() || !are_even(out)) return alltoall(std::vector(out.size(), in), out);
    nccl_.group([&] { nccl_.queue(api_.allgather, in.data(), out[0].data(), in.size(), Type::kUInt8); });
  }

  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    const int self = nccl_.position();
    nccl_.gpu().copy(in[self].data(), out[self].data(), in[self].size());
    nccl_.exchange([&] {
      for (int peer = 0; peer < nccl_.size(); ++peer) {
        if (peer == self) continue;
        if (!in[peer].empty()) nccl_.queue(api_.send, in[peer].data(), in[peer].size(), Type::kUInt8, peer);
        if (!out[peer].empty())
          nccl_.queue(api_.receive, out[peer].data(), out[peer].size(), Type::kUInt8, peer);
      }
    });
  }

 private:
  Communicator& nccl_;
  const Api& api_;
  std::unique_ptr<Backend> fallback_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(Communicator& communicator, std::unique_ptr<Backend> fallback) {
  return std::make_unique<NcclBackend>(communicator, std::move(fallback));
}

}  // namespace hvd::ops::nccl
