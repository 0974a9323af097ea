#pragma once

#include <atomic>

#include "ops/shm/channel.h"
#include "ops/tensor.h"

namespace hvd::ops::shm {

/// Lets one of two members read the other's input where it lies, by Linux's cross-memory attach. That is one
/// copy, where staging takes two. Nobody ever writes into another process.
class SingleCopy {
 public:
  explicit SingleCopy(Channel& channel);

  /// Whether it is worth trying for a transfer of this size. The same on both members.
  bool suits(size_t size) const;
  /// These two return the same on both members: false if the data has to be staged after all.
  bool send(ConstBytes in);
  bool receive(Bytes out);

 private:
  Channel& channel_;
  pid_t process_;
  /// The system does not allow it, as under Yama's or a container's restrictions.
  bool is_refused_ = false;
  /// The receiver reads this after the data. It proves that the process id named the sender, which it does
  /// not between containers, and that the sender had not given the transfer up.
  std::atomic<uint64_t> token_;
};

}  // namespace hvd::ops::shm
