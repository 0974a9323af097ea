#pragma once

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <span>

#include "ops/base/doorbell.h"
#include "ops/base/file.h"

/// The layout of a host's shared memory. Zeroed memory is its valid initial state.
namespace hvd::ops::shm {

inline constexpr size_t kSlotCount = 8;
inline constexpr size_t kSlotSize = size_t{1} << 20;
inline constexpr size_t kLogCells = 8192;

/// Guards one staging buffer. Its owner fills the buffer and stamps it; the last reader clears the stamp.
struct alignas(64) SlotHeader {
  std::atomic<uint64_t> stamp;
  std::atomic<uint32_t> readers;
  /// Stands in for the buffer where it is large enough, so that stamp and data cross in one cache line.
  alignas(16) std::array<std::byte, 48> pocket;
};

enum class Presence : uint32_t { kArriving, kPresent, kLeft, kDead };

/// What the others need to know of a rank.
struct Member {
  Doorbell doorbell;
  alignas(64) std::atomic<uint64_t> log_cursor;
  std::array<SlotHeader, kSlotCount> slots;
  pthread_mutex_t lifeline;
  std::atomic<Presence> presence;
  cpu_set_t cores;
  int quota;    ///< In cores.
  int threads;  ///< What the user asked for, or 0.
};

/// One cache line of the log: a fragment of one rank's message.
struct alignas(64) LogCell {
  std::atomic<uint64_t> written;  ///< Its position in the log plus one.
  uint16_t sender;
  uint8_t size;
  bool last;
  std::array<char, 52> text;
};

struct LogRing {
  alignas(64) std::atomic<uint64_t> tail;
  std::array<LogCell, kLogCells> cells;
};

struct SharedState {
  LogRing log;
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

 private:
  static size_t size_for(size_t members);
  size_t members_offset() const { return count_ * kSlotCount * kSlotSize + sizeof(SharedState); }

  size_t count_;
  std::byte* base_;
};

}  // namespace hvd::ops::shm
