#pragma once

#include <memory>
#include <optional>
#include <span>

#include "core/launch.h"
#include "core/negotiation/request.h"
#include "core/options.h"
#include "core/transport/note.h"
#include "ops/backend.h"

namespace hvd::ops::shm {
class Exchanger;
}

namespace hvd::core {

/// Where a rank is. The cross group is the ranks with its local rank, one on each host.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int cross_rank = 0;
  int cross_size = 1;
  /// Whether all hosts have equally many ranks.
  bool is_homogeneous = true;
};

/// How the ranks of a job reach each other: it carries announcements, delivers the one order of decisions
/// and makes backends. One thread at a time uses it, and no call but a backend's waits for another rank.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Placement placement() const = 0;
  /// Its doorbell rings when a message for this rank arrives.
  virtual ops::Waiter& waiter() = 0;

  virtual void announce(std::span<const Announcement> announcements) = 0;
  /// Takes the next batch of the job's order, if it is there.
  virtual bool receive(Batch& batch) = 0;
  /// Whether `receive` may have something to do.
  virtual bool has_news() = 0;
  /// Whether messages wait for room, so that `receive` must be called again although no request is open.
  virtual bool has_unsent() const { return false; }
  /// How long this rank may sleep, if nobody rings, before `receive` needs calling again.
  /// `is_waiting`: it has a request of its own open.
  virtual Duration sleep_limit(bool is_waiting) const = 0;

  /// Where all ranks may agree on a request without announcing it; see engine/fast_path.h. Null if the job
  /// has no such place, or another rank has announced something and so will not come.
  virtual ops::shm::Exchanger* exchanger() { return nullptr; }
  /// Hands the listener the notes that were sent before an exchange.
  virtual void receive_notes() {}

  virtual void send(const Note& /*note*/) {}
  /// It is called from within `receive` and `check_peers`, and may send or throw.
  virtual void set_listener(const NoteListener& /*listener*/) {}
  /// Those of `silent` whose notes to this rank pass through another of them.
  virtual RankSet hidden_among(const RankSet& /*silent*/) const { return {}; }

  /// Whether a transfer of CPU tensors is all processor work, on cores that the ranks' computing would fill.
  virtual bool takes_compute_time() const { return false; }

  /// For a set of two or more ranks, this one among them. No other backend of this rank has the same number
  /// for `set`. Does not communicate.
  virtual std::unique_ptr<ops::Backend> make_backend(int set, const RankSet& members) = 0;

  /// Sets what ends the runtime if the application finalises MPI while this transport is open.
  virtual void set_shutdown(const std::function<void()>& /*shut_down*/) {}

  /// Throws if a rank is known to have died. May be called in the middle of a transfer.
  virtual void check_peers() = 0;
  /// Throws the error that names a dead rank, if that turns out to be why MPI has just failed.
  virtual void explain_failure() {}
  /// The last call. There is no `culprit` if the others have been told that this rank leaves; else the
  /// job has failed because of that rank, which may be this one.
  virtual void close(std::optional<int> culprit) = 0;
};

/// Whether MPI's launcher started the job, or the runtime needs MPI for it.
bool is_mpi_job(const Launch& launch, const Options& options);

/// Picks the transport that suits the launch, and blocks until all ranks have arrived.
std::unique_ptr<Transport> connect(const Launch& launch, const Options& options, const Check& interrupt);

/// A job on one host. Announcements go into a ring in shared memory, and every rank runs its own negotiator
/// over that ring, so all reach the same order with no leader to wait for. Notes go through a mailbox, which
/// a stopped rank cannot block.
std::unique_ptr<Transport> make_host_transport(const Launch& launch, const Options& options,
                                               const Check& interrupt);

/// Whether `connect` would start MPI.
bool needs_mpi(const Launch& launch, const Options& options);

}  // namespace hvd::core
