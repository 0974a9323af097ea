#pragma once

#include <vector>

#include "ops/rank_set.h"
#include "ops/shm/local_peers.h"

namespace hvd::ops::shm {

/// Passes staging buffers between the members of one process set, with no barrier.
///
/// An operation is a series of numbered steps. In a step, a member may `acquire` a buffer of its own, fill it
/// and `publish` it; each reader then `await`s and `release`s it. A rank's buffers serve all its process
/// sets, so its memory does not grow with their number. A step reuses the buffer of `kSlotCount` steps
/// before.
class Channel {
 public:
  /// Joins those of `ranks` that are on this host. `id` tells this channel from the others that any of its
  /// members uses. It may be negative, and its lowest 24 bits count.
  Channel(LocalPeers& host, const RankSet& ranks, int id) : host_(host), id_(static_cast<uint64_t>(id)) {
    for (size_t position = 0; position < host.ranks().size(); ++position) {
      if (position == host.self()) self_ = members_.size();
      if (ranks.contains(host.ranks()[position])) members_.push_back(position);
    }
  }

  size_t size() const { return members_.size(); }
  size_t self() const { return self_; }

  /// Begins an operation. `size` is the most that any member puts into a buffer, if all of them know it.
  void next_operation(size_t size = kSlotSize) {
    ++operation_;
    slots_ = kSlotCount;
    is_inline_ = size <= sizeof(SlotHeader::inline_data);
  }

  /// For an operation with no more than four steps under way. Fewer buffers leave more of the cache to the
  /// data.
  void use_few_slots() { slots_ = 4; }

  std::byte* acquire(size_t step) {
    const SlotHeader& own = header(self_, step);
    host_.waiter().until([&] { return own.stamp.load() == 0; });
    return buffer(self_, step);
  }

  /// `reads(member)` says which of the others will await this step.
  template <class Reads>
  void publish(size_t step, const Reads& reads) {
    uint32_t readers = 0;
    for_each_peer([&](size_t peer) { readers += reads(peer) ? 1 : 0; });
    if (readers == 0) return;
    SlotHeader& own = header(self_, step);
    own.readers.store(readers, std::memory_order_relaxed);  // The stamp publishes it, with the buffer.
    own.stamp.store(stamp(step));
    for_each_peer([&](size_t peer) {
      if (reads(peer)) doorbell(peer).wake_driver();
    });
    // Fetch the next header early: a reader wrote to it last, so it is in another core's cache.
    __builtin_prefetch(&header(self_, step + 1), /*rw=*/1);
  }

  void publish(size_t step) {
    publish(step, [](size_t) { return true; });
  }

  /// For a few of many members, without a look at the rest.
  void publish_to(size_t step, std::span<const size_t> readers) {
    if (readers.empty()) return;
    SlotHeader& own = header(self_, step);
    own.readers.store(static_cast<uint32_t>(readers.size()), std::memory_order_relaxed);
    own.stamp.store(stamp(step));
    for (const size_t reader : readers) doorbell(reader).wake_driver();
  }

  /// A member may read its own buffer this way too, until it acquires that buffer again.
  /// A sole reader may write an answer into it, which the owner finds by acquiring that step again.
  std::byte* await(size_t member, size_t step) {
    const SlotHeader& theirs = header(member, step);
    const uint64_t expected = stamp(step);
    if (member != self_) host_.waiter().until([&] { return theirs.stamp.load() == expected; });
    return buffer(member, step);
  }

  void release(size_t member, size_t step) {
    SlotHeader& theirs = header(member, step);
    if (member == self_ || theirs.readers.fetch_sub(1) != 1) return;
    theirs.stamp.store(0);
    doorbell(member).wake_driver();
  }

  /// Starts with the member after this one, so that not all members turn to the same peer at once.
  template <class Visit>
  void for_each_peer(const Visit& visit) const {
    for (size_t peer = self_ + 1; peer < size(); ++peer) visit(peer);
    for (size_t peer = 0; peer < self_; ++peer) visit(peer);
  }

 private:
  /// Identifies a step. The fields may wrap around: a stamp is cleared after use, so it need only differ from
  /// the other stamps that are in use at the same time.
  uint64_t stamp(size_t step) const {
    return (id_ << 40) | ((operation_ & 0x7ffff) << 21) | ((step & 0xfffff) << 1) | 1;
  }
  size_t slot(size_t step) const { return (operation_ + step) & (slots_ - 1); }
  SlotHeader& header(size_t member, size_t step) const {
    return host_.member(members_[member]).slots[slot(step)];
  }
  std::byte* buffer(size_t member, size_t step) const {
    if (is_inline_) return header(member, step).inline_data.data();
    return host_.segment().slot(members_[member], slot(step));
  }
  Doorbell& doorbell(size_t member) const { return host_.member(members_[member]).doorbell; }

  LocalPeers& host_;
  std::vector<size_t> members_;  // Their positions on the host.
  size_t self_ = 0;
  uint64_t id_;
  uint64_t operation_ = 0;
  size_t slots_ = kSlotCount;  // A power of two.
  bool is_inline_ = false;
};

}  // namespace hvd::ops::shm
