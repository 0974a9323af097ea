#pragma once

#include <stdexcept>
#include <string>

namespace hvd {

/// The base of all that hvdcpp throws. `what()` names the operation, the ranks and the way out.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, int peer = -1) : std::runtime_error(message), peer_(peer) {}

  /// The global rank that caused it, or -1.
  int peer() const { return peer_; }

 private:
  int peer_;
};

/// A call was refused on this rank. Nothing was sent, and the runtime stays usable.
struct InvalidArgumentError : Error {
  using Error::Error;
};

/// A call is well formed, but not possible.
struct UnsupportedError : Error {
  using Error::Error;
};

/// Ranks disagree, on a shape for example. All of them get this error, and the runtime stays usable.
struct MismatchError : Error {
  using Error::Error;
};

/// The rank `peer()` has died, has left or never came.
struct PeerLostError : Error {
  using Error::Error;
};

/// The runtime has ended, or belongs to the parent of this forked process.
struct NotRunningError : Error {
  using Error::Error;
};

/// Ranks wait for each other. The runtime has ended.
struct DeadlockError : Error {
  using Error::Error;
};

/// A rank was awaited for longer than `Options::stall_shutdown`. The runtime has ended.
struct StallError : Error {
  using Error::Error;
};

/// A time limit has passed. After that of `wait_for`, the call is still pending; that of a group ends the
/// group. The runtime stays usable.
struct TimeoutError : Error {
  using Error::Error;
};

/// A member's GPU has no room for the result. All members get this error, and the runtime stays usable.
struct OutOfMemoryError : Error {
  using Error::Error;
};

/// The operating system, MPI, CUDA or NCCL failed.
struct SystemError : Error {
  using Error::Error;
};

}  // namespace hvd
