#include "ops/base/buffer.h"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <new>

#include "ops/base/error.h"
#include "ops/base/thread.h"

namespace hvd::ops {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;
/// Below this, malloc keeps blocks well enough by itself.
constexpr size_t kSmallestReused = size_t{128} << 10;
/// The most that is kept in all, apart from one larger block of a size that was asked for twice in a row.
constexpr size_t kSpareBytes = size_t{16} << 20;

/// Rounds up by at most an eighth, so that a block serves sizes that vary a little.
size_t capacity_for(size_t size) {
  const size_t unit = std::bit_floor(size) / 8;
  return (size + unit - 1) / unit * unit;
}

/// Freed blocks that are kept for reuse. There is no lock, since a forked child frees its copies of tensors
/// too, and could inherit a lock that is held.
class Spares {
 public:
  void* take(size_t capacity) {
    if (capacity > kSpareBytes) {
      is_looping_ = last_large_.exchange(capacity) == capacity;
      Block* block = large_.exchange(nullptr);
      if (block != nullptr && block->capacity == capacity) return block;
      std::free(block);
      return nullptr;
    }
    for (std::atomic<Block*>& slot : small_) {
      Block* block = slot.load() == nullptr ? nullptr : slot.exchange(nullptr);
      if (block == nullptr) continue;
      if (block->capacity == capacity) {
        small_bytes_ -= capacity;
        return block;
      }
      if (Block* other = slot.exchange(block)) drop_small(other);
    }
    return nullptr;
  }

  void give(void* memory, size_t capacity) {
    auto* block = new (memory) Block{capacity};
    if (capacity > kSpareBytes) {
      std::free(is_looping_ ? large_.exchange(block) : block);
    } else {
      keep_small(block);
    }
    (capacity > kSpareBytes ? got_large_ : got_small_) = true;
    if (!is_watched_.exchange(true)) watch();
  }

 private:
  struct Block {
    size_t capacity;
  };

  void keep_small(Block* block) {
    small_bytes_ += block->capacity;
    for (size_t turn = 0; turn < small_.size() && small_bytes_ > kSpareBytes; ++turn) {
      drop_small(small_[(next_ + turn) % small_.size()].exchange(nullptr));
    }
    drop_small(small_[next_++ % small_.size()].exchange(block));
  }

  void drop_small(Block* block) {
    if (block != nullptr) small_bytes_ -= block->capacity;
    std::free(block);
  }

  void clear() {
    for (std::atomic<Block*>& slot : small_) drop_small(slot.exchange(nullptr));
    std::free(large_.exchange(nullptr));
    last_large_ = 0;
  }

  void watch() try {
    start_thread("hvd-spares", [this] {
      for (bool is_in_use = true; is_in_use;) {
        std::this_thread::sleep_for(std::chrono::milliseconds(400));
        const bool large_is_in_use = got_large_.exchange(false);
        if (!large_is_in_use) std::free(large_.exchange(nullptr));
        is_in_use = got_small_.exchange(false) || large_is_in_use;
      }
      is_watched_ = false;
      clear();
    }).detach();
  } catch (const std::exception&) {
    is_watched_ = false;
    clear();
  }

  std::array<std::atomic<Block*>, 8> small_{};
  std::atomic<size_t> small_bytes_ = 0;
  std::atomic<size_t> next_ = 0;
  std::atomic<Block*> large_ = nullptr;
  std::atomic<size_t> last_large_ = 0;
  std::atomic<bool> is_looping_ = false;
  std::atomic<bool> got_small_ = false;
  std::atomic<bool> got_large_ = false;
  std::atomic<bool> is_watched_ = false;
};

constinit Spares spares;

[[noreturn]] void fail_to_allocate(size_t size) {
  fail(ErrorCode::kSystem, "out of memory: could not allocate ", size, " bytes.", limits_behind(ENOMEM));
}

}  // namespace

Buffer::Buffer(size_t size) {
  if (size < kSmallestReused) {
    // posix_memalign bypasses malloc's cache, and takes ten times as long.
    auto* block = static_cast<std::byte*>(std::malloc(size + kAlignment));
    if (block == nullptr) fail_to_allocate(size);
    const size_t padding = -reinterpret_cast<uintptr_t>(block) % kAlignment;
    memory_ = {block + padding, Release{size, padding}};
    return;
  }
  const size_t capacity = capacity_for(size);
  void* memory = spares.take(capacity);
  if (memory == nullptr) {
    const bool is_huge = size >= 2 * kHugePage;
    if (posix_memalign(&memory, is_huge ? kHugePage : kAlignment, capacity) != 0) fail_to_allocate(size);
    if (is_huge) madvise(memory, capacity, MADV_HUGEPAGE);
  }
  memory_ = {static_cast<std::byte*>(memory), Release{size, 0}};
}

void Buffer::Release::operator()(std::byte* memory) const {
  size < kSmallestReused ? std::free(memory - padding) : spares.give(memory, capacity_for(size));
}

}  // namespace hvd::ops
