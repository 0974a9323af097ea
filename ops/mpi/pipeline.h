#pragma once

#include <array>
#include <optional>

#include "ops/base/buffer.h"
#include "ops/cpu/piece_stream.h"
#include "ops/mpi/communicator.h"
#include "ops/mpi/stages.h"

/// Long transfers go in segments, of which several are under way at once.
namespace hvd::ops::mpi {

/// How a long transfer is cut up.
struct Pipelining {
  static constexpr size_t kShortestMessage = size_t{4} << 10;
  static constexpr size_t kLongestSegment = size_t{4} << 20;

  size_t message_size;
  /// How many steps a segment has between its stages, and so how many are under way at once.
  size_t lag;

  /// What one step carries to each member. It shrinks as they grow, to bound the memory in flight.
  size_t part_size(size_t members) const {
    return std::clamp(kLongestSegment / members / 64 * 64, kShortestMessage, message_size);
  }
};

/// Over TCP, MPI sends messages of this size eagerly. Longer ones need a handshake, which would queue behind
/// the data and leave the network idle.
inline constexpr Pipelining kOverTcp{size_t{60} << 10, 4};
/// With RDMA, only a few KiB are sent eagerly. A long message pays for its handshake, and is not copied.
inline constexpr Pipelining kOverRdma{size_t{512} << 10, 2};
/// Within a host, MPI copies by one system call a message, and there is no wire to keep busy.
inline constexpr Pipelining kWithinHost{size_t{2} << 20, 1};

/// Up to this size, the network's latency matters and the number of bytes does not.
inline constexpr size_t kFewBytes = size_t{64} << 10;

/// From this many hosts on, a host no longer exchanges data with every other one.
inline constexpr size_t kManyHosts = 8;

/// When the MPI library's own collectives are used.
enum class LibraryUse : uint8_t { kOnManyHosts, kAlways, kNever };

/// What picks the algorithms. It is the same on all ranks.
struct Tuning {
  Pipelining pipelining = kOverTcp;
  LibraryUse library_use = LibraryUse::kOnManyHosts;
  /// Whether every rank runs MPI at MPI_THREAD_MULTIPLE, which `Subcommunicators` needs.
  bool has_threads = false;
};

/// What the MPI backends of one rank share. They run one at a time.
struct Context : Tuning {
  Communicator comm;
  const Waiter* waiter = nullptr;
  /// Lets MPI move all transfers on.
  Check progress;
  Buffer scratch;
  Subcommunicators subcommunicators;
};

/// Takes each of `count` segments through the stages, `lag` steps apart.
template <class... Function>
void pipeline(size_t lag, size_t count, const Function&... stages) {
  for (size_t step = 0; step < count + (sizeof...(stages) - 1) * lag; ++step) {
    size_t delay = 0;
    (((step >= delay && step - delay < count ? stages(step - delay) : void()), delay += lag), ...);
  }
}

/// Calls `send(extent)` for each message that `bytes` are cut into.
template <class Send>
void for_each_message(const Pipelining& pipelining, Extent bytes, const Send& send) {
  for (size_t index = 0; index < bytes.chunk_count(pipelining.message_size); ++index)
    send(bytes.chunk(index, pipelining.message_size));
}

/// What a segment needs while it is under way.
struct Segment {
  explicit Segment(const Communicator& comm) : transfers(comm) {}

  Transfers transfers;
  std::byte* spare = nullptr;
  std::byte* inbox = nullptr;
  /// For messages that are not sent as they are.
  std::byte* outbox = nullptr;
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
};

/// The segments that are under way, each with three scratch blocks of `pace.length` bytes.
class Window {
 public:
  Window(Context& context, Pace pace)
      : context_(context), width_(pace.depth + 1), length_((pace.length + 63) / 64 * 64) {
    if (context.scratch.size() < 3 * width_ * length_) context.scratch = Buffer(3 * width_ * length_);
  }
  /// For a `pipeline` of up to three stages, with the context's lag.
  Window(Context& context, size_t length) : Window(context, {length, 2 * context.pipelining.lag}) {}

  Segment& operator[](size_t index) {
    std::optional<Segment>& segment = segments_.at(index % width_);
    if (!segment) {
      segment.emplace(context_.comm).spare = context_.scratch.data() + 3 * (index % width_) * length_;
      segment->inbox = segment->spare + length_;
      segment->outbox = segment->inbox + length_;
    }
    return *segment;
  }

  /// That segment, once its transfers are done.
  Segment& settled(size_t index) {
    (*this)[index].transfers.wait(*context_.waiter);
    return (*this)[index];
  }

 private:
  static constexpr size_t kWidest = 2 * kOverTcp.lag + 1;

  Context& context_;
  size_t width_;
  size_t length_;
  std::array<std::optional<Segment>, kWidest> segments_;
};

}  // namespace hvd::ops::mpi
