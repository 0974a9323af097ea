#pragma once

#include <map>
#include <set>
#include <span>
#include <utility>

#include "core/pmi/message.h"
#include "core/pmi/rendezvous.h"

namespace hvd::core::pmi {

/// PMI's "PMI_process_mapping", which tells MPI the host of each rank. Hosts are numbered from 0.
std::string process_mapping(std::span<const int> hosts);

/// What the server answers. It is pure code with no socket, and the caller numbers the connections.
class Service {
 public:
  static constexpr size_t kMostKeysOfRank = 256;

  /// A line for a connection. An empty one asks the caller to close it.
  struct Reply {
    int connection = 0;
    std::string line;
  };

  /// `name` is the job's, and must be unique.
  Service(Rendezvous rendezvous, int size, std::string name);

  void connect(int connection, std::string nonce);
  void receive(int connection, std::string_view bytes);
  /// Does nothing if the connection is unknown.
  void disconnect(int connection);
  std::vector<Reply> take_replies() { return std::exchange(replies_, {}); }

  bool is_admitted(int connection) const;
  /// Whether all ranks have come.
  bool has_started() const { return has_started_; }

 private:
  struct Peer {
    std::string nonce;
    MessageReader reader;
    int rank = -1;
    std::string host;
    size_t keys = 0;
  };

  // These return false if the connection must close.
  bool admit(int connection, Peer& peer, const Message& message);
  bool answer_rank(const Peer& peer, const Message& message);
  bool answer_mpi(int connection, Peer& peer, const Message& message);

  void start();
  void report_absent();
  void enter_barrier(std::set<int>& entered, int rank, const std::string& release);
  void send(int connection, std::string line) { replies_.push_back({connection, std::move(line)}); }
  void broadcast(const std::string& line);

  Rendezvous rendezvous_;
  int size_;
  std::string name_;
  std::map<int, Peer> peers_;
  std::map<int, int> connections_;  // By rank.
  std::map<std::string, std::string, std::less<>> values_;
  bool has_started_ = false;
  int depth_ = 0;
  bool needs_mpi_ = false;
  /// Where a rank has reached rank 0, other than by loopback.
  std::string own_address_;
  // MPI's barrier and hvdcpp's own.
  std::set<int> in_barrier_;
  std::set<int> waiting_;
  bool has_blamed_ = false;
  /// The line that has told the ranks that the job is over.
  std::string ending_;
  std::vector<Reply> replies_;
};

}  // namespace hvd::core::pmi
