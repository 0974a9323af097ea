#pragma once

#include <array>
#include <functional>
#include <optional>

#include "ops/base/buffer.h"
#include "ops/cpu/piece_stream.h"
#include "ops/mpi/communicator.h"

/// Long transfers go in segments, of which several are under way at once.
namespace hvd::ops::mpi {

/// Work on each segment, in step with a transfer.
using Stage = std::function<void(Extent)>;

struct Stages {
  Stage before;  ///< The segment is about to be sent.
  Stage after;   ///< It has arrived.
};

inline void call(const Stage& stage, Extent extent) {
  if (stage) stage(extent);
}

/// How a long transfer is cut up.
struct Pipelining {
  size_t message_size;
  /// How many steps a segment has between its stages, and so how many are under way at once.
  size_t lag;

  /// What one step carries to each member. It shrinks as they grow, to bound the memory in flight.
  size_t part_size(size_t members) const {
    return std::clamp((size_t{4} << 20) / members / 64 * 64, size_t{4} << 10, message_size);
  }
};

/// MPI sends messages of this size eagerly. Longer ones need a handshake, which would queue behind the data
/// and leave the network idle.
inline constexpr Pipelining kOverNetwork{size_t{60} << 10, 4};
/// Within a host, MPI copies by one system call a message, and there is no wire to keep busy.
inline constexpr Pipelining kWithinHost{size_t{2} << 20, 1};

/// What the MPI backends of one rank share. They run one at a time.
struct Context {
  Communicator comm;
  const Waiter* waiter = nullptr;
  Pipelining pipelining = kOverNetwork;
  Buffer scratch;
};

/// Takes each of `count` segments through the stages, `pipelining.lag` steps apart.
template <class... Function>
void pipeline(Pipelining pipelining, size_t count, const Function&... stages) {
  for (size_t step = 0; step < count + (sizeof...(stages) - 1) * pipelining.lag; ++step) {
    size_t delay = 0;
    (((step >= delay && step - delay < count ? stages(step - delay) : void()), delay += pipelining.lag), ...);
  }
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

/// The segments that are under way, each with three scratch blocks of `length` bytes.
class Window {
 public:
  Window(Context& context, size_t length)
      : context_(context), width_(2 * context.pipelining.lag + 1), length_((length + 63) / 64 * 64) {
    if (context.scratch.size() < 3 * width_ * length_) context.scratch = Buffer(3 * width_ * length_);
  }

  Segment& operator[](size_t index) {
    std::optional<Segment>& segment = segments_[index % width_];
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
  static constexpr size_t kWidest = 2 * std::max(kOverNetwork.lag, kWithinHost.lag) + 1;

  Context& context_;
  size_t width_;
  size_t length_;
  std::array<std::optional<Segment>, kWidest> segments_;
};

}  // namespace hvd::ops::mpi
