#pragma once

#include <span>
#include <string>

#include "core/negotiation/process_sets.h"
#include "core/negotiation/wire.h"

namespace hvd::core {

/// The error for the first thing that these announcements of one key disagree on, with who said what. Empty
/// if they differ in nothing but strides.
std::string find_mismatch(std::span<const Announcement> variants);
/// The same for the tensors of a send and of its receive.
std::string find_message_mismatch(const Announcement& send, const Announcement& receive);
/// For a flat request that all members hold, and that agrees otherwise: the error for the first member that
/// sends another more or less than that one expects.
std::string find_count_mismatch(std::span<const Announcement> variants, const ProcessSet& set);

// A damaged message may still decode. The functions below refuse what no rank of a job of `size` can have
// sent, before its numbers are used as indices.

inline bool fits(const RankSet& ranks, int size) { return ranks.empty() || ranks.runs().back().end <= size; }

inline bool is_plausible(const Request& request, int size) {
  if (adds_set(request.kind)) {
    const bool has_order = request.kind == Kind::kAddGroup;
    return !request.members.empty() && fits(request.members, size) &&
           (has_order ? std::ranges::is_permutation(request.order, request.members.to_vector())
                      : request.order.empty());
  }
  if (is_point_to_point(request.kind)) {
    return request.tensors.size() == 1 && request.target < size &&
           (request.target != kAnySource || request.kind == Kind::kReceive);
  }
  return request.kind != Kind::kRemoveSet || (request.target != kGlobalSet && !request.joinable);
}

inline void require_plausible(const Announcement& announcement, int size) {
  wire::Reader::require(fits(announcement.ranks, size) && announcement.last < size &&
                        is_plausible(*announcement.key.request, size));
}

inline void require_plausible(const Decision& decision, int size) {
  wire::Reader::require(fits(decision.absent, size) && (!decision.value_is_rank() || decision.value < size) &&
                        is_plausible(*decision.key.request, size));
}

/// The error of a request for whose result the GPUs of `ranks` have no room.
std::string describe_lack_of_memory(const Key& key, const RankSet& ranks);

}  // namespace hvd::core
