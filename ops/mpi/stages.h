#pragma once

#include <algorithm>
#include <functional>

namespace hvd::ops::mpi {

/// How a backend takes a stream between hosts.
struct Pace {
  /// Of a segment, in bytes.
  size_t length;
  /// The most segments that it begins after one that it has yet to finish.
  size_t depth;
};

/// Work within a host on each segment of a transfer, before it is sent and after it has arrived.
///
/// That work is collective, so all ranks of the host must do it in one order, although each sends other data
/// or none. This class keeps that order: a segment's `after` follows `before` of the next `depth` segments.
class Stages {
 public:
  using Work = std::function<void(size_t segment)>;

  /// For a transfer with no such work.
  Stages() = default;
  Stages(size_t count, size_t depth, Work before, Work after)
      : count_(count), depth_(depth), before_(std::move(before)), after_(std::move(after)) {}

  /// A backend calls these two for its segments, each in ascending order.
  void before(size_t segment) {
    for (; begun_ < std::min(segment + 1, count_); ++begun_) before_(begun_);
  }
  void after(size_t segment) {
    for (; ended_ < std::min(segment + 1, count_); ++ended_) {
      before(ended_ + depth_);
      after_(ended_);
    }
  }

  /// Does what is left, which is everything on a rank that sends nothing.
  void finish() { after(count_); }

 private:
  size_t count_ = 0;
  size_t depth_ = 0;
  Work before_;
  Work after_;
  size_t begun_ = 0;
  size_t ended_ = 0;
};

}  // namespace hvd::ops::mpi
