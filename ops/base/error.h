#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

#include "ops/base/limits.h"
#include "ops/base/text.h"

namespace hvd::ops {

enum class ErrorCode : uint8_t {
  kInvalidArgument,  ///< Refused on this rank; nothing was sent.
  kUnsupported,      ///< Well formed, but not possible.
  kMismatch,         ///< Ranks disagree. All of them get this error, and the runtime stays usable.
  kPeerLost,         ///< Another rank died, left or never came.
  kNotRunning,       ///< The runtime has ended, or belongs to the parent of this forked process.
  kDeadlock,         ///< Ranks wait for each other. The runtime has ended on all of them.
  kStall,            ///< A rank was awaited for too long. The runtime has ended.
  kSystem,           ///< The operating system or a library failed.
  kTimeout,          ///< The time limit of a group or of one wait has passed. The runtime stays usable.
  kOutOfMemory,      ///< A GPU has no room for a result. All members get this, and the runtime stays usable.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, int peer = -1)
      : std::runtime_error(message), code_(code), peer_(peer) {}

  ErrorCode code() const { return code_; }
  /// The global rank that caused the error, or -1.
  int peer() const { return peer_; }

  /// The error of a runtime that has ended, or has lost a rank. `cause` is one or more whole sentences.
  static Error shutdown(ErrorCode code, std::string_view cause, int peer = -1) {
    // Programs that were written for Horovod look for the words at the end.
    return {code, cat(kShutdownLead, cause, " (In Horovod's words: Horovod has been shut down.)"), peer};
  }

  /// The same error, with the name of the operation that it ends.
  Error in_operation(std::string_view label) const {
    std::string text = what();
    text.insert(text.starts_with(kShutdownLead) ? kShutdownLead.size() : 0, cat(label, ": "));
    return {code_, text, peer_};
  }

 private:
  static constexpr std::string_view kShutdownLead = "hvdcpp has shut down: ";

  ErrorCode code_;
  int peer_;
};

template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, cat(parts...));
}

[[noreturn]] inline void fail_system(std::string_view action, int error = errno) {
  fail(ErrorCode::kSystem, "could not ", action, ": ", std::generic_category().message(error), ".",
       limits_behind(error));
}

}  // namespace hvd::ops
