#include "core/rank_claim.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "core/transport/transport.h"
#include "ops/base/processes.h"
#include "ops/shm/rendezvous.h"

namespace hvd::core {
namespace {

using namespace std::chrono_literals;
using ops::HeldName;

/// The ancestors that have the same launcher's variables, nearest first.
std::vector<int> ancestors_in_job(int pid, const Launch& launch) {
  std::vector<int> ancestors;
  for (pid = ops::parent_of(pid); pid > 0 && ops::was_started_with(pid, launch.inherited_variable);
       pid = ops::parent_of(pid)) {
    ancestors.push_back(pid);
  }
  return ancestors;
}

bool descends_from(int ancestor) {
  int pid = getppid();
  while (pid > 0 && pid != ancestor) pid = ops::parent_of(pid);
  return pid > 0;
}

bool has_loaded_hvdcpp(int pid) {
  return ops::has_loaded(pid, "/hvdcpp/_native.") || ops::has_loaded(pid, "/libhvdcpp.so");
}

}  // namespace

RankClaim::RankClaim(const Launch& launch, const Options& options, const ops::Check& interrupt)
    : launch_(launch) {
  if (launch.inherited_variable.empty()) return;
  ancestors_ = ancestors_in_job(getpid(), launch);
  depth_ = static_cast<int>(std::ranges::count_if(ancestors_, has_loaded_hvdcpp));
  const int first_process = ancestors_.empty() ? getpid() : ancestors_.back();
  prefix_ = ops::shm::socket_name(launch.job.empty() ? cat("pid", first_process) : launch.job);
  if (!wins_rank(options, interrupt)) become_child(options);
}

void RankClaim::become_child(const Options& options) {
  options.warn(cat("this process is a child of rank ", launch_.rank,
                   " and has only inherited the launcher's variables, so init() makes it a job of one rank. "
                   "For it to be that rank instead, all ranks must start such a process, from a parent that "
                   "has not called init() or has called shutdown()."));
  starting_.reset();
  release();
  launch_ = {.is_child = true};
}

bool RankClaim::has_parent_in_job(const Launch& launch) {
  return std::ranges::any_of(ancestors_in_job(getpid(), launch), has_loaded_hvdcpp);
}

void RankClaim::on_started() {
  if (starting_) HeldName::keep(name(Stage::kHasStarted, launch_.rank, depth_));
  starting_.reset();
}

void RankClaim::release() {
  std::call_once(released_, [this] { running_.reset(); });
}

std::string RankClaim::name(Stage stage, int rank, int depth) const {
  return cat(prefix_, "/", static_cast<int>(stage), ".", rank, ".", depth);
}

std::optional<int> RankClaim::depth_above(Stage stage, int rank) const {
  for (int depth = 0; depth < depth_; ++depth) {
    if (HeldName::holder(name(stage, rank, depth))) return depth;
  }
  return std::nullopt;
}

int RankClaim::count_ranks(Stage stage, int depth) const {
  int count = 0;
  for (int rank = 0; rank < launch_.size; ++rank) count += HeldName::holder(name(stage, rank, depth)) ? 1 : 0;
  return count;
}

/// Whether another process is this rank right now.
bool RankClaim::is_taken() const {
  if (depth_above(Stage::kRunning, launch_.rank)) return true;
  const int holder =
      HeldName::holder(name(Stage::kRunning, launch_.rank, depth_)).value_or(HeldName::kUnknownHolder);
  if (holder == HeldName::kUnknownHolder || holder == getpid()) return false;
  // A scheduler's variables may be the same in two jobs, which then meet one after the other.
  if (launch_.launcher == Launcher::kScheduler && depth_ == 0) return descends_from(holder);
  // Programs that one shell script runs side by side are no children. An orphan of the holder is one.
  const auto is_own_ancestor = [&](int pid) {
    return std::ranges::find(ancestors_, pid) != ancestors_.end();
  };
  return depth_ > 0 || is_own_ancestor(holder) ||
         std::ranges::none_of(ancestors_in_job(holder, launch_), is_own_ancestor);
}

bool RankClaim::wins_rank(const Options& options, const ops::Check& interrupt) {
  // The name is taken before the look-up, so that only one of two workers that start together gets it.
  running_.emplace(name(Stage::kRunning, launch_.rank, depth_));
  if (!launch_.comm && is_taken()) return false;
  starting_.emplace(name(Stage::kStarting, launch_.rank, depth_));
  // With `comm`, not all ranks need to come.
  if (depth_ == 0 || launch_.comm || !launch_.subset.empty()) return true;
  launch_.depth = depth_;
  if (!peers_come_at_same_depth(options, interrupt)) return false;
  // These processes must not meet their parents, should those call init() meanwhile.
  if (!launch_.job.empty()) launch_.job += cat(".depth", depth_);
  return true;
}

/// A driver starts such a process on every rank. A child shows by the other ranks coming with their parents.
bool RankClaim::peers_come_at_same_depth(const Options& options, const ops::Check& interrupt) const {
  const bool uses_mpi = needs_mpi(launch_, options);
  const std::optional<int> earlier_depth = depth_above(Stage::kHasStarted, launch_.rank);
  if (earlier_depth && uses_mpi) return false;  // MPI starts only once for each rank.
  if (launch_.job.empty() || launch_.local_size == Launch::kUnknown) return true;

  // MPI also joins ranks that cannot see each other's names, so it must have time left for that.
  const Duration patience = uses_mpi ? options.start_timeout / 2 : options.start_timeout;
  RankSet missing = RankSet::range(0, launch_.size).without({launch_.rank});
  for (Duration waited{}, moment = 1ms;; waited += moment, moment = std::min<Duration>(2 * moment, 20ms)) {
    bool has_parent_come = depth_above(Stage::kRunning, launch_.rank).has_value();
    for (const int rank : missing.to_vector()) {
      if (HeldName::holder(name(Stage::kStarting, rank, depth_))) {
        missing = missing.without({rank});
      } else if (depth_above(Stage::kStarting, rank)) {
        has_parent_come = true;
      }
    }
    if (launch_.size - missing.size() >= launch_.local_size) return true;
    if (has_parent_come) return false;
    if (earlier_depth &&
        (waited > patience || count_ranks(Stage::kHasStarted, *earlier_depth) < launch_.size)) {
      return false;  // The parent has left the job, and some other rank will start no such process.
    }
    if (waited > patience) break;
    if (interrupt) interrupt();
    std::this_thread::sleep_for(moment);
  }
  if (uses_mpi) return true;
  launch_.report("arrived");
  launch_.report_culprit(ops::shm::absence_of(missing, patience));
  throw ops::shm::absence_of(missing, patience);
}

}  // namespace hvd::core
