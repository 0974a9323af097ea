#include "core/pmi/socket.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>

namespace hvd::core::pmi {
namespace {

constexpr int kStreamType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses resolve(const std::string& host, int port, std::string& failure) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int code = getaddrinfo(host.c_str(), cat(port).c_str(), &hints, &first))
    failure = gai_strerror(code);
  return {first, freeaddrinfo};
}

/// Empty for a loopback address, and for one that is not IP's.
std::string numeric_text(const sockaddr* address) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> letters{};
  getnameinfo(address, size, letters.data(), letters.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string text = letters.data();
  return text.starts_with("127.") || text == "::1" ? "" : text;
}

std::string address_of_end(int (*ask)(int, sockaddr*, socklen_t*), int descriptor) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  return ask(descriptor, address, &size) == 0 ? numeric_text(address) : "";
}

}  // namespace

std::map<std::string, std::string> interfaces_by_address() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> list(first, freeifaddrs);
  std::map<std::string, std::string> names;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    names[numeric_text(entry->ifa_addr)] = entry->ifa_name;
  }
  names.erase("");
  return names;
}

Socket Socket::listen(const std::string& host, std::span<const int> ports) {
  // An IPv6 socket serves IPv4 too, but not every kernel has one.
  const auto choices = host.empty() ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{host};
  std::string failure;
  for (const int port : ports) {
    for (const std::string& choice : choices) {
      const Addresses address = resolve(choice, port, failure);
      if (!address) continue;
      Socket listener([&] { return socket(address->ai_family, kStreamType, 0); });
      listener.set_option(SOL_SOCKET, SO_REUSEADDR, 1);
      listener.set_option(IPPROTO_IPV6, IPV6_V6ONLY, 0);
      if (bind(listener.descriptor(), address->ai_addr, address->ai_addrlen) == 0 &&
          ::listen(listener.descriptor(), SOMAXCONN) == 0) {
        return listener;
      }
      const int error = errno;
      failure = std::generic_category().message(error);
      if (error == EADDRINUSE) break;
    }
  }
  fail(ErrorCode::kSystem, "rank 0 cannot listen for the other ranks at port ", bracketed(ports), ": ",
       failure, ". Name a free port other than MASTER_PORT in HVDCPP_PMI_PORT, on all ranks.");
}

std::pair<Socket, Socket> Socket::pair() {
  std::array<int, 2> ends{-1, -1};
  Socket first([&] {
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
    return ends[0];
  });
  if (!first.is_open()) ops::fail_system("make a pair of sockets");
  return {std::move(first), Socket([&] { return ends[1]; })};
}

Socket Socket::connect(const std::string& host, int port, Duration patience, std::string& failure) {
  const Addresses addresses = resolve(host, port, failure);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Socket link([&] { return socket(address->ai_family, kStreamType, 0); });
    int error = ::connect(link.descriptor(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      socklen_t size = sizeof error;
      error = ETIMEDOUT;
      if (link.await(POLLOUT, patience)) getsockopt(link.descriptor(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error == 0) {
      link.set_tcp_options();
      return link;
    }
    failure = std::generic_category().message(error);
  }
  return {};
}

Socket Socket::accept() const {
  Socket link([&] { return accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC); });
  if (link.is_open()) link.set_tcp_options();
  return link;
}

std::string Socket::own_address() const { return address_of_end(getsockname, descriptor()); }

std::string Socket::peer_address() const { return address_of_end(getpeername, descriptor()); }

bool Socket::send_line(std::string_view line) const {
  const std::string bytes = cat(line, "\n");
  return send(descriptor(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL) == std::ssize(bytes);
}

std::optional<std::string> Socket::receive() const {
  std::array<char, 4096> bytes{};
  const ssize_t size = recv(descriptor(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (size > 0) return std::string(bytes.data(), static_cast<size_t>(size));
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return "";
  return std::nullopt;
}

bool Socket::await_input(Duration patience) const { return await(POLLIN, patience); }

void Socket::shut_down() const { shutdown(descriptor(), SHUT_RDWR); }

bool Socket::await(short events, Duration patience) const {  // NOLINT(google-runtime-int)
  pollfd request{.fd = descriptor(), .events = events};
  return poll(&request, 1, static_cast<int>(patience / std::chrono::milliseconds(1))) > 0;
}

void Socket::set_option(int level, int option, int value) const {
  setsockopt(descriptor(), level, option, &value, sizeof value);
}

void Socket::set_tcp_options() const {
  set_option(IPPROTO_TCP, TCP_NODELAY, 1);
  // A host that loses its power or its network closes nothing. The kernel gives up on it after 20 s.
  set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(IPPROTO_TCP, TCP_KEEPIDLE, 5);
  set_option(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(IPPROTO_TCP, TCP_USER_TIMEOUT, 20'000);
}

}  // namespace hvd::core::pmi
