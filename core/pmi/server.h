#pragma once

#include <atomic>
#include <thread>

#include "core/pmi/service.h"
#include "core/pmi/socket.h"

namespace hvd::core::pmi {

/// Connects a `Service` to the network, on a thread of rank 0. It listens only until all ranks have come.
class Server {
 public:
  /// The limits for connections that have yet to prove that they are a rank's.
  struct Limits {
    size_t most_unadmitted = 256;
    Duration time_to_join = std::chrono::seconds(10);
  };

  /// It serves until `own_rank`, its connection to rank 0, ends.
  Server(const Rendezvous& rendezvous, int size, Socket own_rank, Limits limits);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { thread_.join(); }

 private:
  /// Connections are numbered in the order of their arrival.
  static constexpr int kOwnRank = 0;

  void serve();
  void add(Socket socket);
  void accept_some();
  void drop_unadmitted();
  void send_replies();

  Limits limits_;
  Service service_;
  Socket listener_;
  std::map<int, Socket> sockets_;
  std::map<int, Clock::time_point> unadmitted_since_;
  int next_connection_ = kOwnRank;
  std::thread thread_;
};

}  // namespace hvd::core::pmi
