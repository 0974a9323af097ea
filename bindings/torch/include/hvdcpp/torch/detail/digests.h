#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "hvdcpp/torch/detail/tensors.h"

/// Reads many tensors for the checks, and waits for their GPU only once. Small tensors are joined first, so
/// that the launches follow the bytes and not the number of tensors.
namespace hvd::detail {

/// So many elements are joined and widened at a time, which bounds the memory that a check takes.
inline constexpr int64_t kDigestChunk = int64_t{1} << 22;

/// Chunks of one device and dtype, and the position of the tensor from which each comes.
struct ChunkBatch {
  Tensors chunks;
  std::vector<size_t> positions;
  int64_t size = 0;

  at::Tensor joined() const { return chunks.size() > 1 ? at::cat(chunks) : chunks[0]; }
};

/// The elements from `start` on in row-major order, at most `chunk` of them. All of a tensor comes in the
/// order of memory, so that a layout such as channels-last needs no copy.
inline at::Tensor chunk_of(const at::Tensor& tensor, int64_t start, int64_t chunk) {
  if (tensor.numel() <= chunk) {
    std::vector<int64_t> dims(static_cast<size_t>(tensor.dim()));
    std::iota(dims.begin(), dims.end(), 0);
    std::sort(dims.begin(), dims.end(),
              [&](int64_t a, int64_t b) { return tensor.stride(a) > tensor.stride(b); });
    return tensor.permute(dims).reshape({-1});
  }
  // Only the rows that are needed are copied, if the layout calls for a copy.
  const int64_t row = tensor.numel() / tensor.size(0);
  const at::Tensor rows = tensor.slice(0, start / row, (start + chunk - 1) / row + 1);
  return rows.reshape({-1}).slice(0, start % row, start % row + chunk);
}

/// Calls `read`, which gives an int64 or bool vector, for batches of at most `chunk` elements. Returns all of
/// its results on the host. A tensor's chunks come in their order.
template <class Read>
std::vector<int64_t> read_in_batches(const Tensors& tensors, int64_t chunk, const Read& read) {
  std::map<std::tuple<at::DeviceType, at::DeviceIndex, at::ScalarType>, ChunkBatch> filling;
  Tensors results;
  for (size_t position = 0; position < tensors.size(); ++position) {
    const at::Tensor& tensor = tensors[position];
    ChunkBatch& batch = filling[{tensor.device().type(), tensor.device().index(), tensor.scalar_type()}];
    for (int64_t start = 0; start < tensor.numel(); start += chunk) {
      const at::Tensor next = chunk_of(tensor, start, chunk);
      if (batch.size + next.numel() > chunk) results.push_back(read(std::exchange(batch, {})));
      batch.chunks.push_back(next);
      batch.positions.push_back(position);
      batch.size += next.numel();
    }
  }
  for (const auto& [kind, batch] : filling) {
    if (batch.size > 0) results.push_back(read(batch));
  }
  if (results.empty()) return {};
  for (at::Tensor& result : results) result = result.to(results[0].device());
  const at::Tensor all = at::cat(results).cpu().to(at::kLong);
  return {all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + all.numel()};
}

/// A weight's bits, as integers of the same width.
inline at::Tensor bits_of(const at::Tensor& weight) {
  const at::Tensor real = weight.is_complex() ? at::view_as_real(weight) : weight;
  const int64_t width = real.element_size();
  return real.view(width == 1 ? at::kByte : width == 2 ? at::kShort : width == 4 ? at::kInt : at::kLong);
}

inline at::Tensor host_vector(const std::vector<int64_t>& values) {
  const at::Tensor vector = at::empty({static_cast<int64_t>(values.size())}, at::dtype(at::kLong));
  std::copy(values.begin(), values.end(), vector.data_ptr<int64_t>());
  return vector;
}

/// The batch's sum up to the end of each chunk. Indexing would have to send those places to the GPU.
inline at::Tensor running_sums(const ChunkBatch& batch) {
  if (batch.chunks.size() == 1) return batch.chunks[0].sum(at::kLong).reshape({1});
  const at::Tensor sums = batch.joined().cumsum(0, at::kLong);
  Tensors ends;
  int64_t end = 0;
  for (const at::Tensor& chunk : batch.chunks) {
    end += chunk.numel();
    ends.push_back(sums.slice(0, end - 1, end));
  }
  return at::cat(ends);
}

/// For each weight, the sums of its chunks' bits, on the CPU. Python's adapter computes the same.
inline Tensors digests(Tensors weights, int64_t chunk = kDigestChunk) {
  for (at::Tensor& weight : weights) weight = bits_of(weight);
  std::vector<std::vector<size_t>> owners;
  const std::vector<int64_t> running = read_in_batches(weights, chunk, [&](const ChunkBatch& batch) {
    owners.push_back(batch.positions);
    return running_sums(batch);
  });
  std::vector<std::vector<int64_t>> sums(weights.size());
  auto next = running.begin();
  for (const std::vector<size_t>& positions : owners) {
    uint64_t before = 0;
    for (const size_t position : positions) {
      const auto after = static_cast<uint64_t>(*next++);
      sums[position].push_back(static_cast<int64_t>(after - std::exchange(before, after)));
    }
  }
  Tensors results;
  for (const std::vector<int64_t>& own : sums) results.push_back(host_vector(own.empty() ? Shape{0} : own));
  return results;
}

/// Those of `tensors` that are on a GPU.
inline Tensors those_on_gpu(Tensors tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.is_cuda(); });
  return tensors;
}

/// For each, a CPU tensor that tells its weights from others. From a GPU, only a digest is copied.
inline Tensors fingerprints(Tensors weights) {
  for (at::Tensor& weight : weights) {
    weight = weight.is_sparse() ? weight.detach().coalesce().values() : weight.detach();
    const bool has_plain_memory = weight.layout() == at::kStrided && !weight.is_meta();
    weight = has_plain_memory ? weight.resolve_conj().resolve_neg() : at::empty({0});
  }
  const Tensors on_gpu = digests(those_on_gpu(weights));
  auto next = on_gpu.begin();
  for (at::Tensor& weight : weights) weight = weight.is_cuda() ? *next++ : bits_of(weight).cpu();
  return weights;
}

/// A plain sum of the bits would miss a flip of the signs, or the halving of 4096 float64 values.
inline int64_t mixed_sum(Tensors tensors) {
  constexpr int64_t kOddFactor = 0x2545f4914f6cdd1d;
  for (at::Tensor& tensor : tensors) tensor = bits_of(tensor);
  const std::vector<int64_t> sums = read_in_batches(tensors, kDigestChunk, [](const ChunkBatch& batch) {
    const at::Tensor wide = batch.joined().to(at::kLong, /*non_blocking=*/false, /*copy=*/true);
    wide.mul_(kOddFactor);
    return wide.bitwise_xor_(wide.bitwise_right_shift(29)).sum().reshape({1});
  });
  return static_cast<int64_t>(std::accumulate(sums.begin(), sums.end(), uint64_t{0}));
}

/// As many CPU tensors, whose checksum changes with the values of `tensors`.
inline Tensors for_checksum(Tensors tensors) {
  const at::Tensor on_gpu = host_vector({mixed_sum(those_on_gpu(tensors))});
  for (at::Tensor& tensor : tensors) tensor = tensor.is_cuda() ? on_gpu : tensor.cpu();
  return tensors;
}

inline bool any_nonzero(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cuda() && tensor.any().item<bool>()) return true;
  }
  const std::vector<int64_t> found =
      read_in_batches(those_on_gpu(tensors), kDigestChunk,
                      [](const ChunkBatch& batch) { return batch.joined().any().reshape({1}); });
  return std::find(found.begin(), found.end(), 1) != found.end();
}

}  // namespace hvd::detail
