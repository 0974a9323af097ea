#pragma once

#include <algorithm>
#include <vector>

#include "core/engine/streams.h"

namespace hvd::core {

/// The CUDA streams that have written gradients since the last round. Backward computes each gradient on the
/// stream of its forward, so those of one bucket can come from several.
class GradientStreams {
 public:
  explicit GradientStreams(Streams& streams) : streams_(streams) {}

  /// The current stream has written a gradient.
  void note() {
    if (!streams_.has_gpu()) return;
    const Stream current = streams_.current();
    if (std::ranges::find(writers_, current) == writers_.end()) writers_.push_back(current);
  }

  /// Makes the current stream wait for all of them, since a request waits for the current stream only.
  void gather() {
    if (writers_.empty()) return;
    const Stream current = streams_.current();
    for (const Stream writer : writers_) streams_.follow(writer, current);
  }

  /// Makes all of them wait for an all-reduce, since each may reuse its gradients' memory once that is freed.
  void release(const Operation& operation) const {
    for (const Stream writer : writers_) Streams::release_to(operation, writer);
  }

  void clear() { writers_.clear(); }

 private:
  Streams& streams_;
  std::vector<Stream> writers_;
};

}  // namespace hvd::core
