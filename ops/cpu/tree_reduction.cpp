#include "ops/cpu/tree_reduction.h"

#include "ops/cpu/kernels.h"
#include "ops/cpu/loops.h"

namespace hvd::ops::cpu {
namespace {

/// Small enough for one at each level of the tree to stay in the first-level cache.
struct alignas(64) PartialTile : std::array<std::byte, 4096> {};

DType partial_dtype(const Reduction& reduction) {
  if (can_reduce_in_stages(reduction)) return reduction.dtype;
  if (is_integer(reduction.dtype)) return size_of(reduction.dtype) <= 2 ? DType::kInt32 : DType::kInt64;
  return is_complex(reduction.dtype) ? DType::kComplex64 : DType::kFloat32;
}

/// No kernel adds 128-bit integers, so the upper and the lower 32 bits of each value have an int64 each.
template <class T>
void split_into_words(const std::byte* in, std::byte* partial, size_t size) {
  const auto* values = reinterpret_cast<const T*>(in);
  auto* words = reinterpret_cast<int64_t*>(partial);
  for (size_t i = 0; i < size / sizeof(T); ++i) {
    words[2 * i] = static_cast<int64_t>(values[i] >> 32);
    words[2 * i + 1] = static_cast<uint32_t>(values[i]);
  }
}

template <class T>
void join_words(const Reduction& reduction, const std::byte* partial, std::byte* out, size_t size) {
  const auto* words = reinterpret_cast<const int64_t*>(partial);
  auto* values = reinterpret_cast<T*>(out);
  for (size_t i = 0; i < size / sizeof(T); ++i) {
    const __int128_t total = __int128_t{words[2 * i]} * (int64_t{1} << 32) + words[2 * i + 1];
    values[i] = loops::scale_128_bits<T>(total, reduction);
  }
}

}  // namespace

TreeReduction::TreeReduction(const Reduction& reduction)
    : whole_(reduction),
      step_{.dtype = partial_dtype(reduction), .combine = reduction.combine},
      growth_(needs_128_bits(reduction) ? 2 : size_of(step_.dtype) / size_of(reduction.dtype)) {}

void TreeReduction::widen(const std::byte* in, std::byte* partial, size_t size) const {
  if (growth_ == 1) return copy(in, partial, size);
  if (whole_.dtype == DType::kInt64) return split_into_words<int64_t>(in, partial, size);
  if (whole_.dtype == DType::kUInt64) return split_into_words<uint64_t>(in, partial, size);
  cpu::widen(whole_.dtype, in, partial, size);
}

void TreeReduction::begin(std::span<const std::byte* const> group, size_t offset, std::byte* partial,
                          size_t size) const {
  if (growth_ == 1 && group.size() > 1) return cpu::reduce(step_, group, offset, partial, size);
  PartialTile operand;
  for (size_t done = 0; done < size; done += operand.size() / growth_) {
    const size_t length = std::min(operand.size() / growth_, size - done);
    widen(group[0] + offset + done, partial + partial_size(done), length);
    for (const std::byte* source : group.subspan(1)) {
      widen(source + offset + done, operand.data(), length);
      add(partial + partial_size(done), operand.data(), length);
    }
  }
}

void TreeReduction::add(std::byte* partial, const std::byte* child, size_t size) const {
  cpu::reduce(step_, std::array<const std::byte*, 2>{partial, child}, 0, partial, partial_size(size));
}

void TreeReduction::finish(std::byte* partial, const std::byte* child, std::byte* out, size_t size) const {
  if (needs_128_bits(whole_)) {
    add(partial, child, size);
    return whole_.dtype == DType::kInt64 ? join_words<int64_t>(whole_, partial, out, size)
                                         : join_words<uint64_t>(whole_, partial, out, size);
  }
  Reduction last = whole_;
  last.dtype = step_.dtype;
  const std::array<const std::byte*, 2> sources{partial, child};
  cpu::reduce(last, sources, 0, growth_ == 1 ? out : partial, partial_size(size));
  if (growth_ > 1) narrow(whole_.dtype, partial, out, size);
}

void TreeReduction::finish(std::byte* partial, std::byte* out, size_t size) const {
  const bool is_power_of_two = std::has_single_bit(static_cast<unsigned>(whole_.divisor));
  if (is_integer(whole_.dtype) ? whole_.divisor == 1 && !needs_128_bits(whole_) : is_power_of_two) {
    scale(step_.dtype, partial, growth_ == 1 ? out : partial, partial_size(size),
          whole_.postscale / whole_.divisor);
    if (growth_ > 1) narrow(whole_.dtype, partial, out, size);
    return;
  }
  // Only the kernel of a sum divides, so it gets zeros to add. For floats they are -0.0, which changes no
  // sign.
  PartialTile zeros{};
  if (!is_integer(step_.dtype)) scale(step_.dtype, zeros.data(), zeros.data(), zeros.size(), -1.0);
  for (size_t done = 0; done < size; done += zeros.size() / growth_)
    finish(partial + partial_size(done), zeros.data(), out + done,
           std::min(zeros.size() / growth_, size - done));
}

void TreeReduction::reduce_branch(std::span<const std::byte* const> sources, size_t node, size_t offset,
                                  std::byte* partial, std::byte* out, size_t size) const {
  const size_t first = node * kGroup;
  const size_t groups = group_count(sources.size());
  begin(sources.subspan(first, std::min(kGroup, sources.size() - first)), offset, partial, size);
  knomial::for_each_child(node, groups, [&](size_t child, size_t end) {
    PartialTile below;
    reduce_branch(sources, child, offset, below.data(), nullptr, size);
    node == 0 && end == groups ? finish(partial, below.data(), out, size) : add(partial, below.data(), size);
  });
}

void TreeReduction::reduce(std::span<const std::byte* const> sources, size_t offset, std::byte* out,
                           size_t size) const {
  // The order matters only to floats.
  if (sources.size() <= kGroup || is_integer(whole_.dtype)) {
    return cpu::reduce(whole_, sources, offset, out, size);
  }
  PartialTile partial;
  for (size_t done = 0; done < size; done += partial.size() / growth_) {
    const size_t length = std::min(partial.size() / growth_, size - done);
    reduce_branch(sources, 0, offset + done, partial.data(), out + done, length);
  }
}

}  // namespace hvd::ops::cpu
