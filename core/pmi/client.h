#pragma once

#include <condition_variable>
#include <mutex>

#include "core/pmi/admission.h"
#include "core/pmi/server.h"

namespace hvd::core::pmi {

/// A rank's side of the protocol; rank 0's also owns the server. Its thread passes MPI's commands on to the
/// server, and hears of ranks that are lost. All methods are thread-safe.
class Client {
 public:
  /// Returns when all ranks have come.
  static std::unique_ptr<Client> join(const Rendezvous& rendezvous, const Member& member, Duration timeout,
                                      const Check& interrupt);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  const Member& member() const { return member_; }
  /// Differs from any other job's.
  const std::string& job_name() const { return job_name_; }
  int host_count() const { return host_count_; }
  /// Whether the ranks span hosts, or any of them has asked for MPI.
  bool needs_mpi() const { return needs_mpi_; }
  /// This host's address on the network over which the ranks have met; empty if that is loopback.
  std::string own_address() const;
  /// The value for PMI_FD.
  int mpi_descriptor() const { return mpi_ends_.second.descriptor(); }

  /// Waits for all ranks. Throws if one is lost or late.
  void barrier(Duration timeout, const Check& interrupt);

  /// Whether a rank's process has ended, or its host has fallen silent.
  bool has_lost_rank() const { return is_over_.load(std::memory_order_relaxed); }
  /// The error that names that rank, if the news comes in time.
  std::optional<Error> await_loss(Duration patience);
  /// Sets what the client's thread calls with that error. It is called at most once, and may take its time.
  void set_on_loss(std::function<void(const Error&)> on_loss);
  /// This rank's runtime has failed because of `culprit`. If its process ends now, the others name that rank.
  void blame(int culprit);

 private:
  Client() = default;

  /// `is_done` is called under the lock.
  void await(const std::function<bool()>& is_done, Duration timeout, const Check& interrupt);
  void run();
  void handle(const Message& message);
  void lose(int rank);
  void end(Error reason);
  void tell_of_loss();
  void send(std::string_view line);

  std::optional<Server> server_;
  Link link_;
  std::pair<Socket, Socket> mpi_ends_ = Socket::pair();
  Member member_;
  Duration timeout_{};
  std::atomic<int> barriers_entered_ = 0;

  std::mutex mutex_;  // Guards what follows, and sends on the link.
  std::condition_variable changed_;
  std::string job_name_;
  std::string server_address_;
  int host_count_ = 0;
  bool needs_mpi_ = false;
  bool is_child_ = false;
  int barriers_passed_ = 0;
  std::optional<int> blamed_;
  std::optional<Error> ending_;
  std::function<void(const Error&)> on_loss_;
  std::atomic<bool> is_over_ = false;

  std::thread thread_;
};

}  // namespace hvd::core::pmi
