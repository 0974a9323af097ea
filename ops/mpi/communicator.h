#pragma once

#include <deque>
#include <exception>

#include "ops/base/waiter.h"
#include "ops/mpi/library.h"

namespace hvd::ops::mpi {

/// Between two ranks, messages with one tag arrive in the order in which they were sent.
enum class Tag : int { kControl, kScatter, kGather };

/// The runtime's own copy of a communicator, so that its messages never meet the application's.
struct Communicator {
  /// Every rank of `parent` calls this.
  static Communicator duplicate(Library& library, Comm parent, const Waiter& waiter);

  /// Every rank's `own`, in rank order.
  template <class Record>
  std::vector<Record> allgather(const Record& own, const Waiter& waiter) const {
    std::vector<Record> records(size);
    allgather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(records)), waiter);
    return records;
  }
  void allgather(ConstBytes own, Bytes all, const Waiter& waiter) const;

  Library* library = nullptr;
  Comm handle{};
  int rank = 0;
  int size = 0;
};

/// The communicators that one rank has made for some of a job's ranks. It frees none unless told to, because
/// after a failure MPI must be left alone.
class Subcommunicators {
 public:
  /// Only `ranks` call this. MPI has only a blocking call for it, which therefore gets a thread of its own,
  /// so that the wait can be given up. That needs MPI_THREAD_MULTIPLE.
  Comm make(const Communicator& parent, std::span<const int> ranks, const Waiter& waiter);
  /// Does nothing unless this object holds `comm`.
  void free(Comm comm) noexcept;
  void free_all() noexcept {
    while (!held_.empty()) free(held_.back());
  }

 private:
  Library* library_ = nullptr;
  std::vector<Comm> held_;
};

/// Sends and receives that are under way together. Those still pending at destruction are cancelled.
class Transfers {
 public:
  explicit Transfers(const Communicator& comm) : comm_(comm) {}
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers() { cancel(); }

  /// Empty data makes no message, on either side.
  void send(int peer, Tag tag, ConstBytes data) {
    if (!data.empty())
      pending_.push_back({comm_.library->send(comm_.handle, peer, static_cast<int>(tag), data)});
  }
  void receive(int peer, Tag tag, Bytes data) {
    if (!data.empty())
      pending_.push_back({comm_.library->receive(comm_.handle, peer, static_cast<int>(tag), data)});
  }
  /// For what `cpu::drop_zero_blocks` has returned. The message's length tells whether any were dropped.
  void receive_restoring_zeros(int peer, Tag tag, Bytes data) {
    receive(peer, tag, data);
    if (!data.empty()) pending_.back().to_restore = data;
  }

  /// How many are still pending, counted from the oldest that is. Moves all on.
  size_t progress() {
    while (!pending_.empty() && try_to_finish(pending_.front())) pending_.pop_front();
    return pending_.size();
  }

  void wait(const Waiter& waiter) {
    while (!pending_.empty())
      waiter.poll_until([this, before = pending_.size()] { return progress() < before; });
  }

  void cancel() {
    for (; !pending_.empty(); pending_.pop_front()) {
      if (!pending_.front().failure) comm_.library->cancel(pending_.front().transfer);
    }
  }

 private:
  struct Pending {
    Transfer transfer;
    Bytes to_restore{};
    /// MPI frees a transfer that has failed, so it must be neither tested again nor cancelled.
    std::exception_ptr failure{};
  };

  bool try_to_finish(Pending& pending) const;

  Communicator comm_;
  std::deque<Pending> pending_;
};

}  // namespace hvd::ops::mpi
