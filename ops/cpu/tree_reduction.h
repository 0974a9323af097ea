#pragma once

#include <span>

#include "ops/cpu/knomial_tree.h"
#include "ops/reduction.h"

namespace hvd::ops::cpu {

/// A reduction of more than 8 sources, in steps that different ranks can take.
///
/// The sources form groups of 8, which are the nodes of a k-nomial tree. A node's partial result starts with
/// its group, in order, and then takes in its children's, in order. Partial results are wide enough for the
/// promises of `Reduction`. Sizes are those of the sources, in bytes.
class TreeReduction {
 public:
  static constexpr size_t kGroup = knomial::kRadix;
  /// How many times the size of its sources a partial result can be.
  static constexpr size_t kMostGrowth = 4;

  explicit TreeReduction(const Reduction& reduction);

  static size_t group_count(size_t sources) { return (sources + kGroup - 1) / kGroup; }
  size_t partial_size(size_t size) const { return size * growth_; }
  /// Combines partial results, and does not scale.
  const Reduction& step() const { return step_; }

  /// Makes the partial result of one prescaled source.
  void widen(const std::byte* in, std::byte* partial, size_t size) const;
  /// Makes the partial result of a group, from `offset` of its prescaled sources.
  void begin(std::span<const std::byte* const> group, size_t offset, std::byte* partial, size_t size) const;
  void add(std::byte* partial, const std::byte* child, size_t size) const;
  /// Adds the root's last child, then divides, postscales and rounds into `out`. It overwrites `partial`.
  void finish(std::byte* partial, const std::byte* child, std::byte* out, size_t size) const;
  /// The same for a partial result that has all sources already.
  void finish(std::byte* partial, std::byte* out, size_t size) const;

  /// As `cpu::reduce`, with the bits that the steps above give.
  void reduce(std::span<const std::byte* const> sources, size_t offset, std::byte* out, size_t size) const;

 private:
  /// For one tile. `out` is used only by the root.
  void reduce_branch(std::span<const std::byte* const> sources, size_t node, size_t offset,
                     std::byte* partial, std::byte* out, size_t size) const;

  Reduction whole_;
  Reduction step_;
  size_t growth_;
};

}  // namespace hvd::ops::cpu
