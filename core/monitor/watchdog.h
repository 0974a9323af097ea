#pragma once

#include <map>
#include <optional>

#include "core/negotiation/request.h"
#include "core/options.h"
#include "core/transport/note.h"

namespace hvd::core {

/// The open request of this rank that has waited longest.
struct Overdue {
  Key key;
  Duration waited{};
  RankSet members;
  /// Zero if it has none.
  Duration time_limit{};
  /// All members have queued it on their GPUs, and it has not ended on this rank's.
  bool is_on_gpu = false;
};

/// What a rank answers when it is asked about a request that another waits for.
struct RequestStatus {
  bool has_submitted = false;
  /// What it is blocked in itself, if anything.
  std::string waits_in;
};

/// Finds out which ranks a long wait is for, warns, and in the end fails the job. It has no thread and no
/// clock of its own.
///
/// The waiting rank asks all others by notes, which bypass the negotiation. That is necessary because the
/// rank that has stopped may be the one that runs the negotiator, or may be in the middle of a transfer.
/// It takes seconds to be sure that a rank does not answer, so that question is asked ahead of the limit.
class Watchdog {
 public:
  struct Callbacks {
    PostNote post;
    std::function<RequestStatus(const Key&)> status;
    /// The ranks that have not left the job.
    std::function<RankSet()> present;
    /// Of some ranks that do not answer, those whose answer would have had to pass through another of them.
    std::function<RankSet(const RankSet&)> hidden_among;
    /// Whether this rank has queued that request on its GPU, which is still busy with earlier work.
    std::function<bool(const Key&)> is_gpu_behind;
  };

  Watchdog(int rank, Options options, Callbacks callbacks);

  /// Returns how much of the time since the last call counts as waiting. Time for which this process was
  /// suspended does not.
  Duration advance(Clock::time_point now);
  /// Call it after `advance`. Once it returns an error, deliver the notes and end the runtime with that.
  std::optional<Error> review(const std::optional<Overdue>& overdue);
  /// Throws if another rank has given the job up.
  void hear(const Note& note);

 private:
  struct Answer {
    RequestStatus status;
    std::string stacks;
  };

  struct Inquiry {
    uint64_t number = 0;
    Key key;
    bool is_on_gpu = false;
    bool is_final = false;
    /// A final one that was asked before the limit had passed.
    bool is_early = false;
    Duration asked_at{};
    RankSet silent;
    std::map<int, Answer> latecomers;

    bool is_about(const Overdue& overdue) const {
      return key == overdue.key && is_on_gpu == overdue.is_on_gpu;
    }
  };

  struct Finding {
    std::string text;
    int culprit = -1;
  };

  void review_warning(const std::optional<Overdue>& overdue);
  /// How long a request may wait before the job fails; zero for ever.
  Duration limit_for(const Overdue& overdue) const;
  std::optional<Error> review_failure(const std::optional<Overdue>& overdue);
  bool is_past(const std::optional<Overdue>& overdue, Duration limit) const;
  /// Whether all ranks have answered, or have had the time to.
  bool is_complete(const Inquiry& inquiry) const;
  Duration patience(bool is_final) const;
  Inquiry ask(const Overdue& overdue, bool is_final);
  void answer(int asker, wire::Reader& in);
  Finding conclude(const Inquiry& inquiry, const Overdue& overdue) const;

  const int rank_;
  const Options options_;
  const Callbacks callbacks_;
  /// A delay that grows with the rank, so that the lowest waiting rank usually asks for all.
  const Duration turn_;
  Clock::time_point last_tick_;
  Duration awake_{};
  Duration next_warning_{};
  Duration next_final_{};
  uint64_t inquiries_ = 0;
  std::optional<Inquiry> warning_inquiry_;
  std::optional<Inquiry> final_inquiry_;
};

}  // namespace hvd::core
