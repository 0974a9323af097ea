#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/types.h"
#include "ops/base/close_on_fork.h"

namespace hvd::core::pmi {

/// A stream socket. A forked worker must not keep it open, because its end is how a death shows.
class Socket {
 public:
  Socket() = default;

  /// Listens at the first free port, and throws if there is none. An empty `host` means all addresses.
  static Socket listen(const std::string& host, std::span<const int> ports);
  /// Two blocking sockets that are connected to each other.
  static std::pair<Socket, Socket> pair();
  /// Not open if no connection came about in time; `failure` then says why.
  static Socket connect(const std::string& host, int port, Duration patience, std::string& failure);
  /// Not open if nobody is waiting, or after an error; errno tells which.
  Socket accept() const;

  bool is_open() const { return file_ && file_->is_open(); }
  int descriptor() const { return file_ ? file_->get() : -1; }

  /// The numeric addresses of a TCP connection's ends. Empty if it does not leave this host.
  std::string own_address() const;
  std::string peer_address() const;

  /// Never waits. Each side awaits its answers, so a buffer that is full means that the other is broken.
  bool send_line(std::string_view line) const;
  /// What has come, which may be nothing. There is no value once the connection has ended.
  std::optional<std::string> receive() const;
  /// Waits until `receive` has something to say.
  bool await_input(Duration patience) const;
  /// Ends the connection, and wakes a thread that waits for it.
  void shut_down() const;

 private:
  explicit Socket(const std::function<int()>& open) : file_(std::make_unique<ops::CloseOnFork>(open)) {}

  bool await(short events, Duration patience) const;  // NOLINT(google-runtime-int): as in pollfd.
  void set_option(int level, int option, int value) const;
  void set_tcp_options() const;

  std::unique_ptr<ops::CloseOnFork> file_;
};

/// The names of this host's network interfaces, but for loopback.
std::map<std::string, std::string> interfaces_by_address();

}  // namespace hvd::core::pmi
