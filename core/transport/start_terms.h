#pragma once

#include <functional>

#include "core/negotiation/validation.h"

namespace hvd::core {

/// Throws the negotiator's error for ranks that disagree, at a point of init() where there is no negotiator
/// yet.
inline void check_start_terms(size_t ranks, const std::function<std::vector<Term>(size_t rank)>& terms_of) {
  std::vector<Announcement> variants;
  for (size_t rank = 0; rank < ranks; ++rank) {
    Announcement variant{.ranks = {static_cast<int>(rank)}};
    variant.key.request = std::make_shared<const Request>(
        Request{.kind = Kind::kAgreement, .name = "init()", .terms = terms_of(rank)});
    merge(std::move(variant), variants);
  }
  if (variants.size() > 1) fail(ErrorCode::kMismatch, find_mismatch(variants));
}

}  // namespace hvd::core
