#pragma once

#include "ops/mpi/pipeline.h"

namespace hvd::ops::mpi {

/// Collectives by the MPI library's own non-blocking ones, so that a site's tuning and its switches apply.
///
/// Such a collective cannot be cancelled, and MPI may go on with it after a wait has been given up. So it
/// never sees a tensor, only scratch memory, which is then kept for good. Segments keep its counts within an
/// int.
class LibraryCollectives {
 public:
  /// `ranks` are two or more ranks of the communicator, and must outlive this object. The first call makes a
  /// communicator for them, unless they are all.
  LibraryCollectives(Context& context, std::span<const int> ranks, size_t self)
      : context_(context), ranks_(ranks), self_(self) {}
  LibraryCollectives(const LibraryCollectives&) = delete;
  LibraryCollectives& operator=(const LibraryCollectives&) = delete;
  ~LibraryCollectives();

  /// Whether these ranks can have a communicator.
  static bool can_join(const Context& context, std::span<const int> ranks);
  /// Whether every MPI gives this reduction the result that `Reduction` describes.
  static bool can_reduce(const Reduction& reduction);
  /// Whether every MPI gathers these parts at a fair speed.
  static bool can_gather(std::span<const Bytes> parts);

  Pace pace() const;

  void allreduce(const PieceStream& stream, const Reduction& reduction, Stages& stages);
  void broadcast(const PieceStream& stream, size_t root, Stages& stages);
  void reducescatter(std::span<const ConstBytes> in, Bytes out, const Reduction& reduction);
  void allgather(ConstBytes in, std::span<const Bytes> out);

 private:
  /// `start` returns a segment's collective, and `finish` follows once that is done. The next one starts
  /// meanwhile.
  template <class Start, class Finish>
  void run(size_t count, size_t length, const Start& start, const Finish& finish);
  void make_equal(Bytes result, Segment& segment) const;
  void wait(Transfer transfer) const;
  Library& library() const { return *context_.comm.library; }

  Context& context_;
  std::span<const int> ranks_;
  size_t self_;
  std::optional<Comm> comm_;
};

}  // namespace hvd::ops::mpi
