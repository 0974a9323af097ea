#pragma once

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <span>

#include "ops/base/doorbell.h"
#include "ops/base/file.h"

/// The layout of a host's shared memory. Zeroed memory is its valid initial state.
///
/// Plain data changes hands only through an atomic that is stored after the last access and loaded before the
/// first. That holds for handing a buffer back too, since Arm, unlike x86, lets a load pass a later store.
///
/// Cache lines have 64 bytes on x86, Graviton and Grace; longer ones would cost only speed. Nothing depends
/// on the size of a page, which is often 64 KiB on Arm: the memory is mapped whole.
namespace hvd::ops::shm {

// An atomic that needs a lock would take one that other processes do not see.
static_assert(std::atomic<uint64_t>::is_always_lock_free);

inline constexpr size_t kSlotCount = 8;
inline constexpr size_t kSlotSize = size_t{1} << 20;
inline constexpr size_t kRingCells = 8192;
/// A rank's buffer in the Exchanger has room for 8 KiB and a request. Beyond that, a backend is quicker.
inline constexpr size_t kOfferSize = (size_t{8} << 10) + 512;
inline constexpr size_t kMostExchanging = 8;
inline constexpr size_t kPipeSize = size_t{32} << 10;

/// Writes to each cache line that a buffer's only reader has read. The owner can then take the line back in
/// one transfer. Between cores with no common cache, that takes half as long as invalidating a clean copy.
inline void make_dirty(std::span<std::byte> lines) {
  for (size_t at = 0; at < lines.size(); at += 64) lines[at] = {};
}

/// Guards one staging buffer. Its owner fills the buffer and stamps it; the last reader clears the stamp.
struct alignas(64) SlotHeader {
  std::atomic<uint64_t> stamp;
  std::atomic<uint32_t> readers;
  /// Takes the place of the buffer for the smallest payloads, so that stamp and data cross in one cache line.
  alignas(16) std::array<std::byte, 48> inline_data;
};

enum class Presence : uint32_t { kArriving, kPresent, kLeft, kDead };

/// What the others need to know of a rank.
struct Member {
  Doorbell doorbell;
  alignas(64) std::atomic<uint64_t> ring_cursor;
  std::array<SlotHeader, kSlotCount> slots;
  /// Whoever writes into one of this rank's pipes sets the bit of its position, modulo their number.
  alignas(64) std::array<std::atomic<uint64_t>, 7> senders;
  /// Whether a request of this rank is in a combining tree, so that it must be woken for that tree's news.
  std::atomic<bool> is_in_tree;
  alignas(64) pthread_mutex_t lifeline;
  std::atomic<Presence> presence;
  cpu_set_t cores;
  int quota;    ///< In cores.
  int threads;  ///< What the user asked for, or 0.
};

/// One cache line of the MessageRing: a fragment of one rank's message.
struct alignas(64) RingCell {
  std::atomic<uint64_t> written;  ///< Its position in the ring plus one.
  uint16_t sender;
  uint8_t size;
  bool last;
  std::array<char, 52> text;
};

struct Ring {
  alignas(64) std::atomic<uint64_t> tail;
  std::array<RingCell, kRingCells> cells;
};

/// A circular buffer of `kPipeSize` bytes from one rank to one other. Both counts are in bytes, and only
/// grow.
struct PipeHeader {
  std::atomic<uint64_t> written;
  std::atomic<uint64_t> read;
};

/// A rank's buffer in the Exchanger.
struct alignas(128) Offer {
  std::atomic<uint64_t> attempt;
  alignas(16) std::array<std::byte, kOfferSize> data;
};

/// The memory of the Exchanger.
struct Exchange {
  /// The last attempt that a rank has contested, and what became of it.
  alignas(128) std::atomic<uint64_t> verdict;
  std::array<std::array<Offer, kMostExchanging>, 2> offers;
};

struct SharedState {
  Ring ring;
  Exchange exchange;
  /// The position, plus one, of the first rank found dead. All blame that one, whoever dies later.
  std::atomic<size_t> first_death;
};

/// A mapping of that memory. It is a memfd: no file system limits it, and it goes with the last process.
class Segment {
 public:
  static File create(int members);

  Segment(const File& file, int members);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::span<Member> members() const { return {reinterpret_cast<Member*>(base_ + members_offset()), count_}; }
  SharedState& shared_state() const {
    return *reinterpret_cast<SharedState*>(base_ + count_ * kSlotCount * kSlotSize);
  }
  std::byte* slot(size_t member, size_t index) const {
    return base_ + (member * kSlotCount + index) * kSlotSize;
  }
  /// The headers lie apart from the buffers, so that a pipe that is never used takes no page.
  PipeHeader& pipe_header(size_t from, size_t to) const {
    return reinterpret_cast<PipeHeader*>(base_ + pipes_offset())[to * count_ + from];
  }
  char* pipe_buffer(size_t from, size_t to) const {
    const size_t headers = count_ * count_ * sizeof(PipeHeader);
    return reinterpret_cast<char*>(base_ + pipes_offset() + headers + (to * count_ + from) * kPipeSize);
  }

 private:
  static size_t size_for(size_t members);
  size_t pipes_offset() const { return members_offset() + count_ * sizeof(Member); }
  size_t members_offset() const { return count_ * kSlotCount * kSlotSize + sizeof(SharedState); }

  size_t count_;
  std::byte* base_;
};

}  // namespace hvd::ops::shm
