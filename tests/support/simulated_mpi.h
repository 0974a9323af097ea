#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "ops/cpu/solo_backend.h"
#include "ops/mpi/two_level_backend.h"
#include "tests/support/mock_library.h"

namespace hvd::ops::mpi {

/// What a rank has exchanged with other hosts.
struct Traffic {
  size_t messages = 0;  ///< Those that it has sent, as for `bytes`.
  size_t bytes = 0;
  size_t longest_message = 0;
  std::set<size_t> peers;
  /// The longest chain of such messages, each sent after the one before had arrived, that ends at this rank.
  size_t rounds = 0;
};

/// MPI's sends and receives between threads, which count them. A send is done at once, and `test` blocks
/// until a message has come, so that a thousand ranks need no polling.
class SimulatedMpi : public MockLibrary {
 public:
  SimulatedMpi(std::deque<SimulatedMpi>& world, int rank, size_t host)
      : world_(world), rank_(rank), host_(host) {}

  size_t host() const { return host_; }
  Traffic take_traffic() { return std::exchange(traffic_, {}); }
  bool is_drained() const { return receives_.empty() && arrived_.empty(); }

  Flavor flavor() const override { return Flavor::kOpenMpi; }
  void cancel(Transfer) override {}

  Transfer send(Comm, int peer, int tag, ConstBytes data) override {
    SimulatedMpi& receiver = world_[peer];
    if (receiver.host_ != host_) {
      ++traffic_.messages;
      traffic_.bytes += data.size();
      traffic_.longest_message = std::max(traffic_.longest_message, data.size());
      traffic_.peers.insert(receiver.host_);
    }
    Message message{{reinterpret_cast<const char*>(data.data()), data.size()},
                    traffic_.rounds + (receiver.host_ != host_ ? 1 : 0)};
    const std::scoped_lock lock(receiver.mutex_);
    receiver.arrived_.emplace(Key{rank_, tag, sent_[{peer, tag}]++}, std::move(message));
    receiver.arrival_.notify_one();
    return {};
  }

  Transfer receive(Comm, int peer, int tag, Bytes data) override {
    if (world_[peer].host_ != host_) traffic_.peers.insert(world_[peer].host_);
    const Transfer transfer{++last_transfer_};
    receives_[transfer] = {{peer, tag, posted_[{peer, tag}]++}, data};
    return transfer;
  }

  bool test(Transfer transfer) override { return transfer == Transfer{} || test_receive(transfer); }

  std::optional<size_t> test_receive(Transfer transfer) override {
    const auto receive = receives_.extract(transfer).mapped();
    std::unique_lock lock(mutex_);
    arrival_.wait(lock, [&] { return arrived_.contains(receive.first); });
    const Message message = std::move(arrived_.extract(receive.first).mapped());
    EXPECT_LE(message.text.size(), receive.second.size());
    message.text.copy(reinterpret_cast<char*>(receive.second.data()), receive.second.size());
    traffic_.rounds = std::max(traffic_.rounds, message.rounds);
    return message.text.size();
  }

 private:
  /// The sender, the tag, and how many such messages came before.
  using Key = std::array<int, 3>;
  struct Message {
    std::string text;
    size_t rounds;
  };

  std::deque<SimulatedMpi>& world_;
  int rank_;
  size_t host_;
  Traffic traffic_;
  std::map<std::pair<int, int>, int> sent_;
  std::map<std::pair<int, int>, int> posted_;
  uintptr_t last_transfer_ = 0;
  std::map<Transfer, std::pair<Key, Bytes>> receives_;
  std::mutex mutex_;
  std::condition_variable arrival_;
  std::map<Key, Message> arrived_;
};

/// Hosts whose ranks are threads, with the real backends. Sends stand in for a host's shared memory too.
class SimulatedCluster {
 public:
  struct Member {
    size_t rank;
    size_t size;
    Backend& backend;
    Context& context;
    SimulatedMpi& mpi;
  };

  explicit SimulatedCluster(std::vector<RankSet> hosts, Pipelining pipelining = kOverTcp)
      : hosts_(std::move(hosts)), pipelining_(pipelining) {
    std::map<int, size_t> host_of;
    for (size_t host = 0; host < hosts_.size(); ++host)
      hosts_[host].for_each([&](int rank) { host_of[rank] = host; });
    for (const auto& [rank, host] : host_of) world_.emplace_back(world_, rank, host);
  }

  /// Runs `body(member)` on all ranks.
  void run(const std::function<void(const Member&)>& body) {
    std::vector<std::jthread> threads(world_.size());
    for (size_t rank = 0; rank < world_.size(); ++rank)
      threads[rank] = std::jthread([&, rank] { run_rank(rank, body); });
    threads.clear();
    for (const SimulatedMpi& mpi : world_) EXPECT_TRUE(mpi.is_drained());
  }

 private:
  void run_rank(size_t rank, const std::function<void(const Member&)>& body) {
    Doorbell doorbell;
    const Waiter waiter(doorbell, /*crowded=*/true);
    const Communicator comm{&world_[rank], {}, static_cast<int>(rank), static_cast<int>(world_.size())};
    const Tuning tuning{pipelining_, LibraryUse::kNever};
    Context context{tuning, comm, &waiter};
    // Each level needs its own scratch memory.
    Context local_context{tuning, comm, &waiter};
    const RankSet& here = hosts_[world_[rank].host()];
    std::unique_ptr<Backend> backend = here.size() == 1
                                           ? make_solo_backend()
                                           : std::make_unique<MpiBackend>(local_context, here.to_vector(), 1);
    if (hosts_.size() == world_.size()) {
      backend =
          std::make_unique<MpiBackend>(context, RankSet::range(0, comm.size).to_vector(), hosts_.size());
    } else {
      backend = std::make_unique<TwoLevelBackend>(context, hosts_, std::move(backend));
    }
    body({rank, world_.size(), *backend, context, world_[rank]});
  }

  std::vector<RankSet> hosts_;
  Pipelining pipelining_;
  std::deque<SimulatedMpi> world_;
};

}  // namespace hvd::ops::mpi
