#pragma once

#include <string>
#include <vector>

#include "ops/base/hmac.h"
#include "ops/base/text.h"

/// Starts MPI for ranks that no MPI launcher has started. MPICH asks its launcher where the other ranks are
/// by PMI-1, the process management interface, and a thread of rank 0 answers in the launcher's place.
/// docs/launchers.md describes the protocol and its limits.
namespace hvd::core::pmi {

/// Where the ranks find rank 0's server.
struct Rendezvous {
  /// The name or address of rank 0's host.
  std::string address;
  /// It tells this job from the others of that host. The server leaves the port itself to torch.distributed.
  int master_port = 0;
  /// The server's port, or 0 for the first free one of those that follow from `master_port`.
  int port = 0;
  std::string secret;
  /// Whether the server listens only at `address`, and not at all of its host's.
  bool is_local = false;

  /// They lie below the ports that Linux and Kubernetes hand out, and differ for neighbouring master ports.
  std::vector<int> ports() const {
    if (port != 0) return {port};
    constexpr int kFirst = 20'000;
    constexpr int kChoices = 8;
    std::vector<int> choices;
    for (int i = 0; i < kChoices; ++i) {
      const int choice = kFirst + master_port % 1000 * kChoices + i;
      if (choice != master_port) choices.push_back(choice);
    }
    return choices;
  }

  /// Shows that `speaker` knows the secret, without giving it away. Each side contributes a fresh nonce.
  std::string proof(std::string_view speaker, std::string_view server_nonce,
                    std::string_view rank_nonce) const {
    return ops::hmac_sha256(secret, cat(speaker, " ", master_port, " ", server_nonce, " ", rank_nonce));
  }
};

}  // namespace hvd::core::pmi
