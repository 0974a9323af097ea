#pragma once

#include <optional>

#include "ops/backend.h"
#include "ops/cuda/gpu.h"
#include "ops/nccl/api.h"
#include "ops/rank_set.h"

namespace hvd::ops::nccl {

/// Whether NCCL can serve a process set. All members get the same answer.
struct Verdict {
  /// Present if it can.
  std::optional<Api> api;
  UniqueId id{};
  /// Otherwise why not, and what to do about it.
  std::string obstacle;
};

/// All members call this together. The vote and the id travel by `host`, the set's CPU backend.
Verdict vote(const std::string& library, const cuda::Gpu& gpu, Backend& host, const RankSet& members,
             int rank);

}  // namespace hvd::ops::nccl
