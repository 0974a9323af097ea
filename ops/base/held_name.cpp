#include "ops/base/held_name.h"

#include <cerrno>
#include <list>
#include <mutex>

#include "ops/base/unix_socket.h"

namespace hvd::ops {
namespace {

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }

}  // namespace

HeldName::HeldName(std::string_view name) {
  const int socket = socket_.emplace(new_socket).get();
  const AbstractAddress address(name);
  if (bind(socket, address.get(), address.size()) != 0 || listen(socket, SOMAXCONN) != 0) socket_.reset();
}

void HeldName::keep(std::string_view name) {
  static std::mutex mutex;
  static auto* const kKept = new std::list<HeldName>;  // Never destroyed: exit handlers may still look it up.
  const std::scoped_lock lock(mutex);
  if (!kKept->emplace_back(name).socket_) kKept->pop_back();
}

std::optional<int> HeldName::holder(std::string_view name) {
  const File socket(new_socket());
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
