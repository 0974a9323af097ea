#include "ops/cuda/fallback_backends.h"

#include "ops/cuda/gpu_memory.h"

namespace hvd::ops::cuda {
namespace {

class CopyBackend final : public Backend {
 public:
  explicit CopyBackend(SharedGpu gpu) : gpu_(std::move(gpu)) {}

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override {
    if (reduction.postscale == 1.0) return broadcast(pieces, 0);
    for (const Piece& piece : pieces) GpuMemory(gpu_).scale(reduction.dtype, piece, reduction.postscale);
  }
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override {
    const Piece piece{in[0].data(), out.data(), out.size()};
    allreduce({&piece, 1}, reduction);
  }
  void allgather(ConstBytes in, std::span<const Bytes> out) override {
    gpu_->copy(in.data(), out[0].data(), in.size());
  }
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    allgather(in[0], out);
  }
  void broadcast(std::span<const Piece> pieces, int /*root*/) override {
    for (const Piece& piece : pieces) gpu_->copy(piece.in, piece.out, piece.size);
  }

 private:
  SharedGpu gpu_;
};

/// Host stand-ins for the device memory of one call.
class Staging {
 public:
  Staging(const Gpu& gpu, const Check& check) : gpu_(gpu) {
    gpu_.drain(check);  // A copy would wait too, but could not be given up.
  }

  Bytes input(ConstBytes device) {
    const Bytes host = allocate(device.size());
    gpu_.download(device, host.data());
    return host;
  }

  Bytes output(Bytes device) { return output(device, allocate(device.size())); }

  std::vector<ConstBytes> inputs(std::span<const ConstBytes> parts) {
    std::vector<ConstBytes> staged;
    for (const ConstBytes part : parts) staged.emplace_back(input(part));
    return staged;
  }

  std::vector<Bytes> outputs(std::span<const Bytes> parts) {
    std::vector<Bytes> staged;
    for (const Bytes part : parts) staged.push_back(output(part));
    return staged;
  }

  std::vector<Piece> in_place(std::span<const Piece> pieces) {
    std::vector<Piece> staged;
    for (const Piece& piece : pieces) {
      const Bytes host = output({piece.out, piece.size}, input({piece.in, piece.size}));
      staged.push_back({host.data(), host.data(), host.size()});
    }
    return staged;
  }

  void write_back() const {
    for (const auto& [host, device] : outputs_) gpu_.upload(host.data(), device);
  }

 private:
  Bytes allocate(size_t size) { return {buffers_.emplace_back(size).data(), size}; }
  Bytes output(Bytes device, Bytes host) { return outputs_.emplace_back(host, device).first; }

  const Gpu& gpu_;
  std::vector<Buffer> buffers_;
  std::vector<std::pair<Bytes, Bytes>> outputs_;
};

class StagingBackend final : public Backend {
 public:
  StagingBackend(SharedGpu gpu, Backend& host, Check check)
      : gpu_(std::move(gpu)), host_(host), check_(std::move(check)) {}

  void allreduce(std::span<const Piece> pieces, const Reduction& reduction) override {
    staged([&](Staging& staging) { host_.allreduce(staging.in_place(pieces), reduction); });
  }
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction) override {
    staged(
        [&](Staging& staging) { host_.reducescatter(staging.inputs(in), staging.output(out), reduction); });
  }
  void allgather(ConstBytes in, std::span<const Bytes> out) override {
    staged([&](Staging& staging) { host_.allgather(staging.input(in), staging.outputs(out)); });
  }
  void alltoall(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    staged([&](Staging& staging) { host_.alltoall(staging.inputs(in), staging.outputs(out)); });
  }
  void alltoall_uniform(std::span<const ConstBytes> in, std::span<const Bytes> out) override {
    staged([&](Staging& staging) { host_.alltoall_uniform(staging.inputs(in), staging.outputs(out)); });
  }
  void gather(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) override {
    staged([&](Staging& staging) { host_.gather(staging.inputs(in), staging.outputs(out), root); });
  }
  void scatter(std::span<const ConstBytes> in, std::span<const Bytes> out, int root) override {
    staged([&](Staging& staging) { host_.scatter(staging.inputs(in), staging.outputs(out), root); });
  }
  void broadcast(std::span<const Piece> pieces, int root) override {
    staged([&](Staging& staging) { host_.broadcast(staging.in_place(pieces), root); });
  }

 private:
  template <class Run>
  void staged(const Run& run) {
    Staging staging(*gpu_, check_);
    run(staging);
    staging.write_back();
  }

  SharedGpu gpu_;
  Backend& host_;
  Check check_;
};

}  // namespace

std::unique_ptr<Backend> make_copy_backend(SharedGpu gpu) {
  return std::make_unique<CopyBackend>(std::move(gpu));
}

std::unique_ptr<Backend> make_staging_backend(SharedGpu gpu, Backend& host, Check check) {
  return std::make_unique<StagingBackend>(std::move(gpu), host, std::move(check));
}

}  // namespace hvd::ops::cuda
