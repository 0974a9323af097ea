#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/types.h"

namespace hvd::core {

enum class Kind : uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kReduce,
  kGather,
  kScatter,
  kOrderedBarrier,  ///< A barrier that is numbered with the unnamed collectives, like one with no tensors.
  kSend,
  kReceive,
  kBarrier,
  kAgreement,  ///< A barrier that compares `terms`.
  kAddSet,
  kAddGroup,  ///< Adds a process set, and needs only that set's members.
  kRemoveSet,
  kJoin,
  kLeaveGroup,  ///< As kLeave, but for one group. It is only announced, and is no operation.
  kLeave,       ///< Its `terms` are compared with those of the ranks that left before. See Negotiator::leave.
  kTimeout,     ///< Announced by a rank whose request has passed its time limit. See waits.h.
  kWaiting,     ///< Announced by a rank that is blocked, and decided only for a deadlock. See waits.h.
};

/// Numbered as in Horovod, which ends at kProduct.
enum class ReduceOp : uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct, kBitAnd, kBitOr, kBitXor };

inline constexpr int kGlobalSet = 0;
/// As the source of a receive: whichever member sends first.
inline constexpr int kAnySource = -1;
/// Stands for a first dimension that may differ between ranks.
inline constexpr int64_t kAnyRows = -1;
/// The name of the request in which the gradient reducer waits for the other ranks.
inline constexpr std::string_view kControlRound = "hvdcpp.control_round";

constexpr bool moves_tensors(Kind kind) { return kind <= Kind::kReceive; }
constexpr bool is_point_to_point(Kind kind) { return kind == Kind::kSend || kind == Kind::kReceive; }
/// The other kinds cannot work in place.
constexpr bool keeps_shape(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kBroadcast || kind == Kind::kReduce ||
         is_point_to_point(kind);
}
constexpr bool reduces(Kind kind) {
  return kind == Kind::kAllreduce || kind == Kind::kReducescatter || kind == Kind::kReduce;
}
constexpr bool has_root(Kind kind) {
  return kind == Kind::kBroadcast || kind == Kind::kReduce || kind == Kind::kGather || kind == Kind::kScatter;
}
constexpr bool adds_set(Kind kind) { return kind == Kind::kAddSet || kind == Kind::kAddGroup; }
/// Whether its decision leaves requests that can never complete. So does that of kRemoveSet, if nobody
/// objects.
constexpr bool cancels_requests(Kind kind) { return kind >= Kind::kLeaveGroup; }
/// Whether a collective that does not keep the shape carries anything from one member to another.
constexpr bool carries(Kind kind, int from, int to, int root) {
  return (kind != Kind::kGather || to == root) && (kind != Kind::kScatter || from == root);
}
std::string_view name_of(Kind kind);
std::string_view name_of(ReduceOp op);
std::string_view name_of(Compression compression);

struct TensorSpec {
  DType dtype = DType::kFloat32;
  Device device = Device::kCpu;
  Shape shape;
  /// The dense layout that this rank would like to send in. Ranks may differ in it.
  Shape strides;
  /// For a flat request whose parts differ in size: the elements that this rank sends to each member, and
  /// then those that it expects from each. Otherwise it is empty, and `shape` holds the size of a part.
  std::vector<int64_t> counts;

  bool operator==(const TensorSpec&) const = default;
};

/// Something that must be the same on all ranks, such as a setting or a parameter's shape. Both strings are
/// written so that they can go into an error.
struct Term {
  std::string subject;
  std::string value;

  bool operator==(const Term&) const = default;
};

/// What a rank asks for: all that the others must agree with, and no data.
struct Request {
  Kind kind = Kind::kAllreduce;
  int set = kGlobalSet;
  /// If empty, requests match by their order within the set.
  std::string name;
  std::vector<TensorSpec> tensors;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1.0;
  double postscale = 1.0;
  /// The global rank of a root, a destination or a source; the id of the set that kRemoveSet removes.
  int target = 0;
  /// A send matches only a receive with the same tag.
  int tag = 0;
  /// The ranks of the set that kAddSet or kAddGroup adds. Those of a flat request's set, for its label.
  RankSet members;
  /// The same ranks, in the order that kAddGroup gives them.
  std::vector<int> order;
  std::vector<Term> terms;
  bool fusable = true;
  /// Whether a rank in join() may take part with nothing.
  bool joinable = false;
  Compression compression = Compression::kNone;
  /// As in Collective.
  bool flat = false;
  /// As in Collective. Ranks may differ in it.
  bool lacks_memory = false;

  bool uses(Device device) const {
    return std::ranges::find(tensors, device, &TensorSpec::device) != tensors.end();
  }
  /// "allreduce 'loss'", or just "allreduce" if it has no name.
  std::string title() const {
    return name.empty() ? cat(name_of(kind)) : cat(name_of(kind), " '", name, "'");
  }
  bool operator==(const Request&) const = default;
};

/// Identifies a pending request. Equal keys on different ranks are matched with each other.
struct Key {
  std::shared_ptr<const Request> request;
  /// Numbers the unnamed requests of a set and scope. It is no part of the Request, so that a loop's unnamed
  /// requests are all equal and can be cached. No two ranks have the same serial for a send or a receive.
  uint64_t serial = 0;

  /// All unnamed collectives are numbered together. So if one rank calls allreduce where another calls
  /// broadcast, the two meet and give an error, not a hang.
  Kind scope() const {
    return request->name.empty() && request->kind <= Kind::kOrderedBarrier ? Kind::kAllreduce : request->kind;
  }

  /// "allreduce 'loss'", as errors name it.
  std::string label() const;

  bool operator==(const Key& other) const {
    return serial == other.serial && request->set == other.request->set && scope() == other.scope() &&
           request->name == other.request->name;
  }

  struct Hash {
    size_t operator()(const Key& key) const {
      return std::hash<std::string>()(key.request->name) + key.serial * 31 + key.request->set;
    }
  };
};

/// Says that `ranks` have submitted this request.
struct Announcement {
  Key key;
  RankSet ranks;
  /// The one of them that submitted last.
  int last = 0;
};

/// Adds an announcement to those of its key, keeping one for each different version of the request.
void merge(Announcement announcement, std::vector<Announcement>& variants);

/// One entry of the job's order: a request that all ranks of its set hold. A send is directly followed by the
/// receive that it has matched.
struct Decision {
  Key key;
  /// Members that do not hold it: they are in join(), or came too late for a new group.
  RankSet absent;
  /// Whether all ranks asked for the same strides. If not, tensors travel row-major.
  bool same_layout = true;
  /// The id of an added set; a number for an agreement, unique in the job; the sender, for a send and for a
  /// receive; else the rank that submitted last.
  int64_t value = 0;
  /// If there is an `objection`, nothing runs, and the request fails with it.
  ErrorCode code = ErrorCode::kMismatch;
  std::string objection;

  bool value_is_rank() const { return key.request->kind != Kind::kAgreement && !adds_set(key.request->kind); }
  /// -1 where `value` holds something else.
  int last_rank() const {
    return value_is_rank() && !is_point_to_point(key.request->kind) ? static_cast<int>(value) : -1;
  }
  /// The sender and the receiver of a send.
  RankSet pair() const { return {static_cast<int>(value), key.request->target}; }
};

/// Decisions that every rank gets together, and may therefore fuse.
using Batch = std::vector<Decision>;

}  // namespace hvd::core
