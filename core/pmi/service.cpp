#include "core/pmi/service.h"

#include <algorithm>

namespace hvd::core::pmi {
namespace {

/// MPICH reads replies into a buffer of 1,024 bytes.
constexpr size_t kLongestMapping = 900;
constexpr size_t kLongestAddress = 64;

}  // namespace

std::string process_mapping(std::span<const int> hosts) {
  // MPI repeats the mapping until it covers all ranks, so ranks that are dealt out in turn need one round.
  size_t period = 1;
  while (!std::ranges::equal(hosts.subspan(period), hosts.first(hosts.size() - period))) ++period;

  struct Block {
    int first_host, hosts, ranks_each;
  };
  std::vector<Block> blocks;
  for (size_t rank = 0; rank < period;) {
    const int host = hosts[rank];
    int ranks = 0;
    for (; rank < period && hosts[rank] == host; ++rank) ++ranks;
    Block* last = blocks.empty() ? nullptr : &blocks.back();
    if (last != nullptr && last->first_host + last->hosts == host && last->ranks_each == ranks)
      ++last->hosts;
    else
      blocks.push_back({host, 1, ranks});
  }
  std::string text;
  for (const Block& block : blocks)
    text += cat(",(", block.first_host, ",", block.hosts, ",", block.ranks_each, ")");
  // A host for each rank is never wrong. It only keeps MPI from using shared memory of its own.
  return cat("(vector", text.size() <= kLongestMapping ? text : cat(",(0,", hosts.size(), ",1)"), ")");
}

Service::Service(Rendezvous rendezvous, int size, std::string name)
    : rendezvous_(std::move(rendezvous)), size_(size), name_(std::move(name)) {}

void Service::connect(int connection, std::string nonce) {
  send(connection, cat("cmd=greeting job=", rendezvous_.master_port, " nonce=", nonce));
  peers_[connection] = {.nonce = std::move(nonce)};
}

void Service::receive(int connection, std::string_view bytes) {
  const auto found = peers_.find(connection);
  if (found == peers_.end()) return;
  Peer& peer = found->second;
  peer.reader.add(bytes);
  while (const std::optional<Message> message = peer.reader.next()) {
    const bool is_valid = peer.rank < 0
                              ? admit(connection, peer, *message)
                              : answer_rank(peer, *message) || answer_mpi(connection, peer, *message);
    if (!is_valid) return disconnect(connection);
  }
  if (peer.reader.has_overflowed()) disconnect(connection);
}

void Service::disconnect(int connection) {
  const auto peer = peers_.extract(connection);
  if (!peer) return;
  send(connection, "");
  if (connections_.erase(peer.mapped().rank) == 0 || !ending_.empty()) return;
  ending_ = cat("cmd=lost rank=", peer.mapped().rank);
  broadcast(ending_);
}

bool Service::is_admitted(int connection) const {
  const auto peer = peers_.find(connection);
  return peer != peers_.end() && peer->second.rank >= 0;
}

bool Service::admit(int connection, Peer& peer, const Message& message) {
  if (message.command() != "join") return false;
  const auto refuse = [&](const std::string& reason) {
    send(connection, "cmd=refused reason=" + reason);
    return false;
  };
  const int rank = message.number("rank");
  const std::string_view nonce = message.text("nonce");
  if (!ops::equal_in_constant_time(message.text("proof"), rendezvous_.proof(cat(rank), peer.nonce, nonce))) {
    return refuse("secret");
  }
  if (message.number("size") != size_ || rank < 0 || rank >= size_) return refuse(cat("size size=", size_));
  // Rank 0 comes first, and sets the depth.
  const int depth = std::max(message.number("depth"), 0);
  if (connections_.empty()) depth_ = depth;
  const std::string proof = rendezvous_.proof("server", peer.nonce, nonce);
  if (depth > depth_) send(connection, "cmd=child proof=" + proof);
  if (depth < depth_ && ending_.empty()) broadcast(ending_ = "cmd=child");
  if (depth != depth_) return false;  // A true rank tries again, until rank 0 itself listens.
  if (has_started() || !connections_.emplace(rank, connection).second) return refuse("taken");
  peer.rank = rank;
  needs_mpi_ = needs_mpi_ || message.number("mpi") == 1;
  peer.host = message.text("host");
  if (const auto address = message.text("server"); !address.empty())
    own_address_ = address.substr(0, kLongestAddress);
  send(connection, "cmd=admitted proof=" + proof);
  if (!ending_.empty())
    send(connection, ending_);
  else if (std::ssize(connections_) == size_)
    start();
  return true;
}

void Service::start() {
  std::map<std::string, int> numbers;
  std::vector<int> hosts;
  hosts.reserve(connections_.size());
  for (const auto& [rank, connection] : connections_) {
    hosts.push_back(numbers.emplace(peers_.at(connection).host, numbers.size()).first->second);
  }
  has_started_ = true;
  values_["PMI_process_mapping"] = process_mapping(hosts);
  broadcast(cat("cmd=start name=", name_, " hosts=", numbers.size(),
                " mpi=", needs_mpi_ || numbers.size() > 1 ? 1 : 0, " server=", own_address_));
}

bool Service::answer_rank(const Peer& peer, const Message& message) {
  if (message.command() == "wait") {
    enter_barrier(waiting_, peer.rank, "cmd=go");
  } else if (message.command() == "give_up") {
    // What it has waited for may have come meanwhile.
    if (ending_.empty() && (!has_started() || waiting_.contains(peer.rank))) report_absent();
  } else if (message.command() == "blame") {
    const int culprit = message.number("rank");
    if (culprit < 0 || culprit >= size_) return false;
    if (!std::exchange(has_blamed_, true)) broadcast(cat("cmd=blamed rank=", culprit));
  } else {
    return false;
  }
  return true;
}

void Service::report_absent() {
  constexpr int kMostListed = 64;
  std::string listed;
  int count = 0;
  for (int rank = 0; rank < size_; ++rank) {
    if (has_started() ? waiting_.contains(rank) : connections_.contains(rank)) continue;
    if (count++ < kMostListed) listed += cat(listed.empty() ? "" : ",", rank);
  }
  broadcast(ending_ = cat("cmd=absent count=", count, " ranks=", listed));
}

bool Service::answer_mpi(int connection, Peer& peer, const Message& message) {
  const std::string_view command = message.command();
  if (!has_started()) return false;
  if (command == "init") {
    send(connection, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0");
  } else if (command == "get_maxes") {
    send(connection, "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0");
  } else if (command == "get_appnum") {
    send(connection, "cmd=appnum appnum=0 rc=0");
  } else if (command == "get_universe_size") {
    send(connection, cat("cmd=universe_size size=", size_, " rc=0"));
  } else if (command == "get_my_kvsname") {
    send(connection, cat("cmd=my_kvsname kvsname=", name_, " rc=0"));
  } else if (command == "put") {
    if (++peer.keys > kMostKeysOfRank) return false;
    values_[std::string(message.text("key"))] = message.text("value");
    send(connection, "cmd=put_result rc=0");
  } else if (command == "get") {
    const auto value = values_.find(message.text("key"));
    send(connection, value == values_.end() ? "cmd=get_result rc=-1 msg=key_not_found"
                                            : "cmd=get_result rc=0 value=" + value->second);
  } else if (command == "barrier_in") {
    enter_barrier(in_barrier_, peer.rank, "cmd=barrier_out rc=0");
  } else if (command == "finalize") {
    send(connection, "cmd=finalize_ack rc=0");
  } else {
    return false;
  }
  return true;
}

void Service::enter_barrier(std::set<int>& entered, int rank, const std::string& release) {
  entered.insert(rank);
  if (std::ssize(entered) < size_) return;
  entered.clear();
  broadcast(release);
}

void Service::broadcast(const std::string& line) {
  // Rank 0 comes last, because its process may end on hearing this, and the server with it.
  std::for_each(connections_.rbegin(), connections_.rend(),
                [&](const auto& entry) { send(entry.second, line); });
}

}  // namespace hvd::core::pmi
