#include "tests/cuda/emulator/mesh.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <memory>

#include "tests/cuda/emulator/device.h"

namespace hvd::emulator {
namespace {

using ops::File;

constexpr size_t kPrefix = sizeof(size_t);

File open_socket() { return File(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)); }

/// A file, since ranks on different test hosts share no abstract addresses.
std::string path_of(const std::string& name, size_t rank) {
  return "/tmp/" + name + "." + std::to_string(rank);
}

/// Binds or connects to a rank's address.
template <class Call>
bool with_address(Call call, const File& socket, const std::string& name, size_t rank) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path_of(name, rank).copy(address.sun_path, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0;
}

/// A message on its way, behind its length.
struct Transfer {
  int socket;
  std::optional<std::string>* destination;
  std::string bytes;
  size_t done = 0;

  bool is_complete() const { return done == bytes.size(); }

  bool advance() {
    if (is_complete()) return false;
    const size_t left = bytes.size() - done;
    const ssize_t moved = destination != nullptr ? recv(socket, &bytes[done], left, 0)
                                                 : send(socket, &bytes[done], left, MSG_NOSIGNAL);
    if (moved <= 0) return false;
    done += moved;
    if (destination == nullptr) return true;
    if (done == kPrefix) {
      size_t length = 0;
      std::memcpy(&length, bytes.data(), kPrefix);
      bytes.resize(kPrefix + length);
    }
    if (is_complete()) *destination = bytes.substr(kPrefix);
    return true;
  }
};

}  // namespace

Mesh::Mesh(const std::string& name, int size, int rank, const std::atomic<bool>& aborted)
    : rank_(rank), aborted_(aborted), peers_(size) {
  const File listener = open_socket();
  require(with_address(bind, listener, name, rank_) && listen(listener.get(), size) == 0,
          "each rank of a communicator has its own number");
  const std::string path = path_of(name, rank_);
  const std::unique_ptr<const char, int (*)(const char*)> file(path.c_str(), unlink);
  for (size_t peer = 0; peer < rank_; ++peer) {
    peers_[peer] = open_socket();
    while (!with_address(connect, peers_[peer], name, peer)) pause();
    send(peers_[peer].get(), &rank_, sizeof(rank_), MSG_NOSIGNAL);
  }
  for (size_t missing = peers_.size() - rank_ - 1; missing > 0; --missing) {
    File connection;
    while (!(connection = File(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)))
                .is_open())
      pause();
    size_t peer = 0;
    while (recv(connection.get(), &peer, sizeof(peer), 0) <= 0) pause();
    peers_.at(peer) = std::move(connection);
  }
}

void Mesh::pause() const {
  if (aborted_) throw Aborted();
  std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void Mesh::exchange(const Messages& outgoing, Messages& incoming) {
  std::vector<Transfer> transfers;
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    if (peer == rank_) continue;
    if (incoming[peer])
      transfers.push_back({peers_[peer].get(), &incoming[peer], std::string(kPrefix, '\0')});
    if (!outgoing[peer]) continue;
    const size_t length = outgoing[peer]->size();
    const std::string prefix(reinterpret_cast<const char*>(&length), kPrefix);
    transfers.push_back({peers_[peer].get(), nullptr, prefix + *outgoing[peer]});
  }
  while (!transfers.empty()) {
    bool moved = false;
    for (Transfer& transfer : transfers) moved = transfer.advance() || moved;
    std::erase_if(transfers, [](const Transfer& transfer) { return transfer.is_complete(); });
    if (!moved) pause();
  }
}

std::vector<std::string> Mesh::share(const std::string& message) {
  const Messages outgoing(peers_.size(), message);
  Messages incoming = outgoing;
  exchange(outgoing, incoming);
  std::vector<std::string> all;
  for (auto& each : incoming) all.push_back(std::move(*each));
  return all;
}

}  // namespace hvd::emulator
