#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "ops/reduction.h"
#include "ops/tensor.h"

namespace hvd::ops::mpi {

/// The family of a library, which decides the launchers that it can talk to.
enum class Flavor : uint8_t { kOpenMpi, kMpich };

constexpr std::string_view name_of(Flavor flavor) {
  return flavor == Flavor::kOpenMpi ? "Open MPI" : "MPICH";
}

/// The bits of a handle of any ABI.
enum class Comm : uintptr_t {};
enum class Transfer : uintptr_t {};

/// A loaded MPI library, whatever its ABI. One thread at a time may call it. A call that fails throws.
class Library {
 public:
  /// Takes a handle from dlopen, which is never closed. Throws if it is no MPI library.
  static std::unique_ptr<Library> bind(void* handle);
  virtual ~Library() = default;

  virtual Flavor flavor() const = 0;
  /// Its version and its path.
  virtual std::string description() const = 0;

  virtual bool is_initialized() = 0;
  virtual bool is_finalized() = 0;
  /// Thread levels are those of abi.h.
  virtual void initialize(int thread_level) = 0;
  virtual int thread_level() = 0;
  virtual void finalize() = 0;
  /// Has MPI_Finalize start by calling `callback`, whoever calls it.
  virtual void before_finalize(void (*callback)()) = 0;

  virtual Comm world() const = 0;
  virtual Comm self() const = 0;
  virtual int rank(Comm comm) = 0;
  virtual int size(Comm comm) = 0;
  /// Only the listed ranks call this, and it blocks until they all have.
  virtual Comm subset(Comm comm, std::span<const int> ranks) = 0;
  /// `copy` is set by the time that the transfer is done.
  virtual Transfer duplicate(Comm comm, Comm& copy) = 0;
  /// Makes errors on `comm` throw, where they would abort the job.
  virtual void return_errors(Comm comm) = 0;
  virtual void free(Comm comm) = 0;

  /// A message must be shorter than 2 GiB.
  virtual Transfer send(Comm comm, int peer, int tag, ConstBytes data) = 0;
  virtual Transfer receive(Comm comm, int peer, int tag, Bytes data) = 0;

  /// A collective cannot be given up, so all that it is given must stay valid until it is done. Its input and
  /// its output must not overlap.
  virtual Transfer allgather(Comm comm, ConstBytes own, Bytes all) = 0;
  virtual Transfer allgatherv(Comm comm, ConstBytes own, Bytes all, const int* sizes, const int* offsets) = 0;
  virtual Transfer broadcast(Comm comm, Bytes data, int root) = 0;
  /// `dtype` is float32, float64, int32 or int64, or uint8 for a bitwise op. `counts` are in elements.
  virtual Transfer allreduce(Comm comm, ConstBytes in, Bytes out, DType dtype, Combine combine) = 0;
  virtual Transfer reducescatter(Comm comm, ConstBytes in, Bytes out, const int* counts, DType dtype,
                                 Combine combine) = 0;

  /// Moves all transfers on. Once it has said true or thrown, `transfer` is spent.
  virtual bool test(Transfer transfer) = 0;
  /// Likewise. Once the message has come, it returns its length, which may be less than there was room for.
  virtual std::optional<size_t> test_receive(Transfer transfer) = 0;
  /// Gives up a send or a receive. Never throws.
  virtual void cancel(Transfer transfer) = 0;
};

}  // namespace hvd::ops::mpi
