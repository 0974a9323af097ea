#pragma once

#include <span>
#include <string>
#include <type_traits>

#include "core/runtime.h"
#include "core/training/gradients.h"

/// The small all-reduces by which the ranks of a process set decide together what to do next.
namespace hvd::core {

/// The process set on which optimizers train.
struct TrainingContext {
  Runtime& runtime;
  const Blocking& blocking;
  int set;
  RankSet members;
  /// They wait here until the ranks have finished their rounds, because showing one may throw.
  mutable std::vector<std::string> warnings{};
  /// A bucket that stood in for a control round, and whose wait this rank gave up. The others may not know.
  mutable Handle interrupted{};
};

inline void wait_for(const TrainingContext& context, Operation& operation) {
  context.blocking.run([&] { context.runtime.wait(operation, context.blocking.interrupt); });
}

/// Gives up an all-reduce. If its transfer has begun, this blocks until the transfer has ended.
inline void detach_from(const TrainingContext& context, Operation& operation) {
  if (operation.is_done()) return context.runtime.detach(operation);
  context.blocking.run([&] { context.runtime.detach(operation); });
}

/// Replaces each value by the highest that any member has. A rank in join() contributes the lowest value of
/// the type. Returns how many members were not in join().
template <class T>
int allreduce_max(const TrainingContext& context, std::string name, std::span<T> values) {
  static_assert(std::is_same_v<T, uint8_t> || std::is_same_v<T, int64_t>);
  Collective collective{.name = std::move(name), .set = context.set, .op = ReduceOp::kMax, .fusable = false};
  collective.inputs.push_back({.data = reinterpret_cast<std::byte*>(values.data()),
                               .dtype = sizeof(T) == 1 ? DType::kUInt8 : DType::kInt64,
                               .shape = {std::ssize(values)}});
  const Handle operation = context.runtime.submit(std::move(collective), Schedule::kOnWait);
  try {
    wait_for(context, *operation);
  } catch (...) {
    detach_from(context, *operation);
    throw;
  }
  return context.members.size() - operation->absent;
}

/// Calls `exchange`, which waits for one request. Returns false if the members' requests differed, so that
/// nothing ran. All of them then get that answer.
template <class Exchange>
bool unless_ranks_differ(const Exchange& exchange) try {
  exchange();
  return true;
} catch (const Error& error) {
  if (error.code() != ErrorCode::kMismatch) throw;
  return false;
}

/// The members that pass true. It is meant for error messages, since its cost grows with the set.
inline RankSet ranks_where(const TrainingContext& context, bool condition) {
  const std::vector<int> ranks = context.members.to_vector();
  std::vector<uint8_t> flags(ranks.size());
  flags[context.members.position_of(context.runtime.placement().rank)] = condition ? 1 : 0;
  allreduce_max(context, "hvdcpp.who", std::span(flags));
  RankSet found;
  for (size_t member = 0; member < ranks.size(); ++member) {
    if (flags[member] != 0) found.add(ranks[member]);
  }
  return found;
}

/// What this rank has to say before a reducer's round and, after `exchange`, what any rank has said.
class Tally {
 public:
  enum OfParameter : size_t {
    kDense,       ///< It has a dense gradient to reduce.
    kSparseDims,  ///< The number of sparse dimensions of a sparse gradient to reduce.
    kRepeated,    ///< Its gradient was reported more than once in the pass.
    kSecondPart,  ///< More was accumulated after its bucket had been sent.
    kParameterFields,
  };
  enum OfBucket : size_t {
    kSent,       ///< It was sent during this pass.
    kAbandoned,  ///< It was sent during a pass that raised.
    kBucketFields,
  };

  enum OfRank : size_t {
    kKept,       ///< The gradients still hold the last round's result, which no step has used.
    kDiscarded,  ///< That result was cleared instead.
    kReordered,  ///< The gradients arrive in another order than the buckets were made for.
    kRankFields,
  };

  Tally(size_t parameters, size_t buckets)
      : bucket_base_(kRankFields + parameters * kParameterFields),
        values_(bucket_base_ + buckets * kBucketFields) {}

  void set(OfRank field, bool value) { values_[field] = value ? 1 : 0; }
  bool has(OfRank field) const { return values_[field] != 0; }

  void set(size_t parameter, OfParameter field, int value = 1) { values_[at(parameter, field)] = value; }
  void set(size_t bucket, OfBucket field) { values_[at(bucket, field)] = 1; }
  uint8_t get(size_t parameter, OfParameter field) const { return values_[at(parameter, field)]; }
  bool has(size_t parameter, OfParameter field) const { return get(parameter, field) != 0; }
  bool has(size_t bucket, OfBucket field) const { return values_[at(bucket, field)] != 0; }

  void exchange(const TrainingContext& context, std::string name) {
    active_ranks_ = allreduce_max(context, std::move(name), std::span(values_));
  }
  /// Takes the place of `exchange` where the members are known to have said the same.
  void set_active_ranks(int count) { active_ranks_ = count; }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(values_.data()), values_.size()}; }
  /// How many members were not in join().
  int active_ranks() const { return active_ranks_; }

 private:
  static size_t at(size_t parameter, OfParameter field) {
    return kRankFields + parameter * kParameterFields + field;
  }
  size_t at(size_t bucket, OfBucket field) const { return bucket_base_ + bucket * kBucketFields + field; }

  size_t bucket_base_;
  std::vector<uint8_t> values_;
  int active_ranks_ = 0;
};

}  // namespace hvd::core
