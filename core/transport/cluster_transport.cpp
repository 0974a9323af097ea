#include "core/transport/cluster.h"

#include "core/pmi/world.h"
#include "core/transport/tree_link.h"
#include "ops/ccl/ccl_backend.h"
#include "ops/ccl/loader.h"
#include "ops/cpu/solo_backend.h"
#include "ops/mpi/process.h"
#include "ops/mpi/two_level_backend.h"
#include "ops/shm/shm_backend.h"

namespace hvd::core {
namespace {

using namespace std::chrono_literals;

class ClusterTransport final : public Transport {
 public:
  ClusterTransport(Cluster cluster, const Options& options, const Check& interrupt)
      : cluster_(std::move(cluster)),
        lease_(lease_mpi(cluster_.comm, interrupt)),
        uses_mpi_alone_(options.backend == BackendChoice::kMpi),
        uses_ccl_(options.backend == BackendChoice::kCcl) {
    const int rank = cluster_.comm.rank;
    const RankSet& neighbours = cluster_.neighbours();
    if (!uses_mpi_alone_ && neighbours.size() > 1) {
      host_.emplace(
          ops::shm::RendezvousOptions{cluster_.job, neighbours.to_vector(), neighbours.position_of(rank),
                                      options.start_timeout, interrupt},
          options.reduce_threads);
    }
    if (uses_ccl_) {
      ops::ccl::configure(ops::ccl::load(),
                          {neighbours.position_of(rank), neighbours.size(), cluster_.hosts.size() > 1});
    }
    waiter().never_spin();
    context_ = {cluster_.tuning, cluster_.comm, &waiter(), [this] { pump(); }};
    link_ = std::make_shared<TreeLink>(cluster_.comm, position_in_tree(cluster_.hosts, rank),
                                       options.cache_capacity);
    if (host_) link_->set_on_sent([this](int peer) { wake(peer); });
  }

  Placement placement() const override { return cluster_.placement(); }
  ops::Waiter& waiter() override { return host_ ? host_->waiter() : own_waiter_; }

  void announce(std::span<const Announcement> announcements) override {
    link_->node().announce(announcements);
    last_news_ = Clock::now();
  }

  bool receive(Batch& batch) override {
    pump();
    return link_->node().receive(batch);
  }

  bool has_news() override try {
    return link_->node().has_decisions() || pmi::has_lost_rank() || link_->has_mail();
  } catch (const Error&) {
    return true;  // `receive` throws it again, where it ends the runtime.
  }

  /// An MPI message wakes nobody, so the rank polls. The longer nothing has happened, the longer it sleeps.
  Duration sleep_limit(bool is_waiting) const override {
    const Duration quiet = Clock::now() - last_news_;
    if (is_waiting || link_->is_sending()) return ops::Waiter::poll_interval(quiet);
    const bool may_be_in_the_way =
        link_->node().may_serve_others() && !link_->node().position().children.empty();
    return may_be_in_the_way ? std::clamp<Duration>(quiet / 16, 50us, 5ms)
                             : std::clamp<Duration>(quiet / 2, 1ms, 20ms);
  }

  void send(const Note& note) override { link_->pass_on(note, note.from); }
  void set_listener(const NoteListener& listener) override { link_->set_listener(listener); }

  RankSet hidden_among(const RankSet& silent) const override {
    RankSet hidden;
    silent.for_each([&](int rank) {
      if (silent.contains(position_in_tree(cluster_.hosts, rank).towards(cluster_.comm.rank)))
        hidden.add(rank);
    });
    return hidden;
  }

  std::unique_ptr<ops::Backend> make_backend(int set, const RankSet& members) override {
    if (!uses_ccl_) return make_own_backend(set, members);
    return ops::ccl::make_backend(make_own_backend(set, members), members.position_of(cluster_.comm.rank),
                                  members.size(), waiter());
  }

  std::unique_ptr<ops::Backend> make_own_backend(int set, const RankSet& members) {
    std::vector<RankSet> hosts;
    for (const RankSet& host : cluster_.hosts) {
      if (RankSet there = host.within(members); !there.empty()) hosts.push_back(std::move(there));
    }
    if (uses_mpi_alone_ || std::ssize(hosts) == members.size()) {
      return std::make_unique<ops::mpi::MpiBackend>(context_, members.to_vector(), hosts.size());
    }
    const RankSet here = cluster_.neighbours().within(members);
    auto local = here.size() == 1 ? ops::make_solo_backend()
                                  : std::make_unique<ops::shm::ShmBackend>(*host_, here, set);
    if (hosts.size() == 1) return local;
    return std::make_unique<ops::TwoLevelBackend>(context_, hosts, std::move(local));
  }

  void set_shutdown(const std::function<void()>& shut_down) override { ops::mpi::set_shutdown(shut_down); }

  void check_peers() override {
    pump();
    if (host_) host_->check_peers();
  }

  void explain_failure() override { check_world(1s); }

  void close(std::optional<int> culprit) override {
    set_shutdown(nullptr);
    link_->set_on_sent(nullptr);
    if (host_) host_->leave(/*as_dead=*/culprit == cluster_.comm.rank);
    auto subcommunicators = std::exchange(context_.subcommunicators, {});
    if (culprit) {
      ops::mpi::mark_broken();
      // All ranks hear of a loss, and a send to a dead rank can crash MPI.
      if (pmi::has_lost_rank()) return;
      if (pmi::world() != nullptr && cluster_.is_whole_world) pmi::world()->blame(*culprit);
      link_->spread_failure(*culprit);
    } else {
      ops::mpi::finish_in_background([link = link_, lease = std::move(lease_), subcommunicators]() mutable {
        pmi::check_world();
        if (!link->relay_until_all_have_left()) return false;
        subcommunicators.free_all();
        return true;
      });
    }
  }

 private:
  void check_world(Duration patience) const try { pmi::check_world(patience); } catch (const Error& loss) {
    throw Error(loss.code(), loss.what(), cluster_.is_whole_world ? loss.peer() : -1);
  }

  void pump() {
    check_world({});
    if (link_->pump()) last_news_ = Clock::now();
  }

  /// Wakes a neighbour in the tree that is on this host. A parent with no driver is still computing and has
  /// yet to announce the request itself, so waking its background thread would gain nothing.
  void wake(int peer) {
    const int position = cluster_.neighbours().position_of(peer);
    if (position < 0) return;
    ops::Doorbell& doorbell = host_->member(position).doorbell;
    peer == link_->node().position().parent ? doorbell.wake_driver() : doorbell.ring();
  }

  Cluster cluster_;
  ops::mpi::Lease lease_;
  bool uses_mpi_alone_;
  bool uses_ccl_;
  ops::Doorbell own_doorbell_;
  ops::Waiter own_waiter_{own_doorbell_, /*crowded=*/true};
  std::optional<ops::shm::LocalPeers> host_;
  ops::mpi::Context context_;
  std::shared_ptr<TreeLink> link_;  // Outlives the transport of a rank that leaves before the others.
  Clock::time_point last_news_ = Clock::now();
};

}  // namespace

std::unique_ptr<Transport> make_cluster_transport(Cluster cluster, const Options& options,
                                                  const Check& interrupt) {
  return std::make_unique<ClusterTransport>(std::move(cluster), options, interrupt);
}

}  // namespace hvd::core
