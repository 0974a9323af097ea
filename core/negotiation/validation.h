#pragma once

#include <span>
#include <string>

#include "core/negotiation/request.h"
#include "core/negotiation/wire.h"

namespace hvd::core {

/// The error for the first thing that these announcements of one key disagree on, with who said what. Empty
/// if they differ in nothing but strides.
std::string find_mismatch(std::span<const Announcement> variants);

// A damaged message may still decode. The functions below refuse what no rank of a job of `size` can have
// sent, before its numbers are used as indices.

inline bool fits(const RankSet& ranks, int size) { return ranks.empty() || ranks.runs().back().end <= size; }

inline bool is_plausible(const Request& request, int size) {
  if (request.kind == Kind::kAddSet) return !request.members.empty() && fits(request.members, size);
  return request.kind != Kind::kRemoveSet || (request.target != kGlobalSet && !request.joinable);
}

inline void require_plausible(const Announcement& announcement, int size) {
  wire::Reader::require(fits(announcement.ranks, size) && announcement.last < size &&
                        is_plausible(*announcement.key.request, size));
}

inline void require_plausible(const Decision& decision, int size) {
  const Kind kind = decision.key.request->kind;
  const bool value_is_rank = kind != Kind::kAgreement && kind != Kind::kAddSet;
  wire::Reader::require(fits(decision.absent, size) && (!value_is_rank || decision.value < size) &&
                        is_plausible(*decision.key.request, size));
}

}  // namespace hvd::core
