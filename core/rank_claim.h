#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/launch.h"
#include "core/options.h"
#include "ops/base/held_name.h"
#include "ops/base/waiter.h"

namespace hvd::core {

/// Decides whether this process is the rank that its environment names, or a child that has only inherited
/// those variables. A child runs as a job of one rank. docs/hvdrun.md has the rules.
///
/// The parent of a true rank may be a wrapper script, so having a parent in the job proves nothing. Instead
/// each process shows how far it has come by names that the others on its host look up. A name holds the
/// process's depth, which is the number of its ancestors in the job that have loaded hvdcpp.
class RankClaim {
 public:
  /// At depth 0 it returns at once. Otherwise it waits until the host's other ranks call init() too.
  RankClaim(const Launch& launch, const Options& options, const ops::Check& interrupt);

  /// Whether a process above this one has the same launcher's variables and has loaded hvdcpp.
  static bool has_parent_in_job(const Launch& launch);

  /// The job that this process is to join.
  const Launch& launch() const { return launch_; }

  /// Makes that a job of one rank. Call it if the meeting shows that this process is a child after all.
  void become_child(const Options& options);
  /// Call it when the ranks have met.
  void on_started();
  /// Lets another process be this rank. Thread-safe, and may be called twice.
  void release();

 private:
  enum class Stage : uint8_t {
    kStarting,    ///< It is in init().
    kRunning,     ///< It has entered init(), and has not shut down.
    kHasStarted,  ///< It has got through init() at some time, and has not exited.
  };

  std::string name(Stage stage, int rank, int depth) const;
  /// The least depth below this process's at which a process of that rank is at that stage.
  std::optional<int> depth_above(Stage stage, int rank) const;
  int count_ranks(Stage stage, int depth) const;
  bool is_taken() const;
  bool wins_rank(const Options& options, const ops::Check& interrupt);
  bool peers_come_at_same_depth(const Options& options, const ops::Check& interrupt) const;

  Launch launch_;
  std::vector<int> ancestors_;
  int depth_ = 0;
  std::string prefix_;
  std::optional<ops::HeldName> starting_;
  std::optional<ops::HeldName> running_;
  std::once_flag released_;
};

}  // namespace hvd::core
