#include "core/pmi/server.h"

#include <poll.h>
#include <sys/resource.h>

#include "ops/base/thread.h"

namespace hvd::core::pmi {
namespace {

/// The usual soft limit of 1,024 open files would cap the job's size.
void make_room_for_sockets(size_t count) {
  constexpr rlim_t kForTheApplication = 512;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= count + kForTheApplication) return;
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, limit.rlim_cur + count);
  if (limit.rlim_cur < count) ops::fail_system("open a connection for each rank", EMFILE);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Server::Server(const Rendezvous& rendezvous, int size, Socket own_rank, Limits limits)
    : limits_(limits),
      service_(rendezvous, size, ops::random_token()),
      listener_(Socket::listen(rendezvous.is_local ? rendezvous.address : "", rendezvous.ports())) {
  make_room_for_sockets(static_cast<size_t>(size) + limits.most_unadmitted);
  add(std::move(own_rank));
  thread_ = ops::start_thread("hvd-pmi-server", [this] { serve(); });
}

void Server::serve() {
  for (send_replies(); sockets_.contains(kOwnRank); send_replies()) {
    std::vector<pollfd> requests;
    requests.reserve(sockets_.size());
    for (const auto& [connection, socket] : sockets_) requests.push_back({socket.descriptor(), POLLIN, 0});
    requests.push_back({service_.is_admitted(kOwnRank) ? listener_.descriptor() : -1, POLLIN, 0});
    constexpr int kExpiryMilliseconds = 100;
    poll(requests.data(), requests.size(), unadmitted_since_.empty() ? -1 : kExpiryMilliseconds);

    auto request = requests.begin();
    for (const auto& [connection, socket] : sockets_) {
      if ((request++)->revents == 0) continue;
      const std::optional<std::string> bytes = socket.receive();
      bytes ? service_.receive(connection, *bytes) : service_.disconnect(connection);
    }
    if (service_.has_started())
      listener_ = {};
    else if (request->revents != 0)
      accept_some();
    drop_unadmitted();
  }
  listener_ = {};
  sockets_.clear();
}

void Server::add(Socket socket) {
  const int connection = next_connection_++;
  sockets_[connection] = std::move(socket);
  if (connection != kOwnRank) unadmitted_since_[connection] = Clock::now();
  service_.connect(connection, ops::random_token());
}

/// Only a few, so that a flood of connections does not push a rank out before it has been heard.
void Server::accept_some() {
  for (size_t count = 0; count <= limits_.most_unadmitted / 16; ++count) {
    Socket socket = listener_.accept();
    if (!socket.is_open()) {
      // With no descriptor to spare, the connection stays queued, and `poll` would return at once.
      if (errno != EAGAIN) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      return;
    }
    add(std::move(socket));
  }
}

void Server::drop_unadmitted() {
  std::erase_if(unadmitted_since_, [&](const auto& entry) {
    return service_.is_admitted(entry.first) || !sockets_.contains(entry.first);
  });
  while (!unadmitted_since_.empty()) {
    const auto [oldest, since] = *unadmitted_since_.begin();
    if (unadmitted_since_.size() <= limits_.most_unadmitted && Clock::now() - since < limits_.time_to_join)
      return;
    service_.disconnect(oldest);
    unadmitted_since_.erase(oldest);
  }
}

void Server::send_replies() {
  for (auto replies = service_.take_replies(); !replies.empty(); replies = service_.take_replies()) {
    for (const auto& [connection, line] : replies) {
      const auto socket = sockets_.find(connection);
      if (socket == sockets_.end()) continue;
      if (line.empty())
        sockets_.erase(socket);
      else if (!socket->second.send_line(line))
        service_.disconnect(connection);
    }
  }
}

}  // namespace hvd::core::pmi
