#include "ops/cpu/solo_backend.h"

#include "ops/cpu/kernels.h"

namespace hvd::ops {
namespace {

class SoloBackend final : public Backend {
 public:
  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override {
    for (const Piece& piece : pieces) {
      cpu::scale(reduction.dtype, piece.in, piece.out, piece.size, reduction.prescale);
      cpu::scale(reduction.dtype, piece.out, piece.out, piece.size, reduction.postscale);
    }
  }

  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override {
    const Piece piece{in[0].data(), out.data(), out.size()};
    allreduce({&piece, 1}, reduction);
  }

  void allgather(ConstBytes in, std::span<const Bytes> out) override {
    cpu::copy(in.data(), out[0].data(), in.size());
  }

  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    allgather(in[0], out);
  }

  void broadcast(std::span<const Piece> pieces, int /*root*/) override {
    for (const Piece& piece : pieces) cpu::copy(piece.in, piece.out, piece.size);
  }
};

}  // namespace

std::unique_ptr<Backend> make_solo_backend() { return std::make_unique<SoloBackend>(); }

}  // namespace hvd::ops
