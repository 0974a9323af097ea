#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "ops/base/file.h"

namespace hvd::emulator {

/// Connects the ranks of one emulated communicator, be they threads or processes, by Unix sockets.
class Mesh {
 public:
  /// By rank. None for a rank with which nothing is exchanged.
  using Messages = std::vector<std::optional<std::string>>;

  /// Thrown by a call that was waiting when `aborted` came true. Nothing else ends a wait for a dead peer.
  struct Aborted {};

  /// Blocks until all ranks are there.
  Mesh(const std::string& name, int size, int rank, const std::atomic<bool>& aborted);

  /// Sends `outgoing`, and replaces each message in `incoming` by that rank's.
  void exchange(const Messages& outgoing, Messages& incoming);
  /// Every rank's message, this one's too.
  std::vector<std::string> share(const std::string& message);

 private:
  void pause() const;

  size_t rank_;
  const std::atomic<bool>& aborted_;
  std::vector<ops::File> peers_;
};

}  // namespace hvd::emulator
