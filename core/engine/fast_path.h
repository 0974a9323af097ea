#pragma once

#include <string>
#include <vector>

#include "core/engine/executor.h"
#include "ops/cpu/piece_stream.h"
#include "ops/shm/exchanger.h"

namespace hvd::core {

/// Decides a blocking collective of all ranks without the negotiator, and carries small tensors along.
///
/// Each rank offers its request at an Exchanger. If all come at about the same time with equal requests and
/// nothing else open, there is nothing to order and nothing to object to. In every other case, which includes
/// all errors, the request is announced as usual.
class FastPath {
 public:
  /// Whether equal requests of this sort need no further check.
  static bool serves(const Operation& operation);

  /// Before the exchange. Returns false if the request is too long for `buffer`.
  bool offer(ops::Bytes buffer, const Operation& operation, const SetContext& set);
  /// After the exchange. Returns whether all ranks have offered that request, and so must all run it now.
  bool compare(const ops::shm::Exchanger& exchanger, const SetContext& set);

  /// Whether the tensors of all ranks came with their requests.
  bool has_payloads() const { return has_payloads_; }
  /// Makes the operation's result from those, with the bits that the backend would give.
  void execute(Operation& operation, const SetContext& set);

 private:
  /// The rows that a rank has for each member or, in an allgather, for all.
  const int64_t* rows_of(size_t rank) const;
  void join_rows(Operation& operation, size_t self);
  /// The bytes that this rank reads of another one's payload.
  ops::Extent part_from(size_t rank, const Operation& operation, size_t self) const;

  std::string description_;
  // An offer holds a byte that says whether it has a payload, the description, the rows and the payload.
  size_t rows_offset_ = 0;
  size_t payload_offset_ = 0;
  bool has_payloads_ = false;
  std::vector<std::byte*> offers_;
  /// This rank's entry is its input itself.
  std::vector<const std::byte*> payloads_;
};

}  // namespace hvd::core
