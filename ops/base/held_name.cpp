#include "ops/base/held_name.h"

#include <pthread.h>

#include <cerrno>
#include <map>
#include <mutex>

#include "ops/base/file.h"
#include "ops/base/unix_socket.h"

namespace hvd::ops {
namespace {

/// The sockets of all names, so that a forked child can close them. Those that are kept have no owner.
struct Sockets {
  std::mutex mutex;
  std::multimap<const HeldName*, File> by_owner;
};

Sockets& sockets() {
  static auto* const kSockets = new Sockets;  // Never destroyed, since a runtime may end in an exit handler.
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork([] { kSockets->mutex.lock(); }, [] { kSockets->mutex.unlock(); },
                     [] {
                       for (auto& entry : kSockets->by_owner) entry.second = File();
                       kSockets->mutex.unlock();
                     });
  return *kSockets;
}

File new_socket() { return File(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)); }

void hold(const HeldName* owner, std::string_view name) {
  const std::scoped_lock lock(sockets().mutex);
  File socket = new_socket();
  const AbstractAddress address(name);
  if (bind(socket.get(), address.get(), address.size()) == 0 && listen(socket.get(), SOMAXCONN) == 0) {
    sockets().by_owner.emplace(owner, std::move(socket));
  }
}

}  // namespace

HeldName::HeldName(std::string_view name) { hold(this, name); }

HeldName::~HeldName() {
  const std::scoped_lock lock(sockets().mutex);
  sockets().by_owner.erase(this);
}

void HeldName::keep(std::string_view name) { hold(nullptr, name); }

std::optional<int> HeldName::holder(std::string_view name) {
  const File socket = new_socket();
  const AbstractAddress address(name);
  if (connect(socket.get(), address.get(), address.size()) != 0) {
    return errno == EAGAIN ? std::optional(kUnknownHolder) : std::nullopt;
  }
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid()) {
    return std::nullopt;
  }
  return peer.pid;
}

}  // namespace hvd::ops
