#include "core/engine/parts.h"

#include <algorithm>

namespace hvd::core {
namespace {

using Part = Operation::Part;

/// The inputs or the outputs of a collective, and the parts that they are cut into.
struct Side {
  const Collective& collective;
  const char* name;
  const std::vector<Tensor>& tensors;
  const std::optional<std::vector<int64_t>>& splits;
  std::vector<Part>& parts;
  size_t members;

  Part whole(size_t tensor) const { return {tensor, 0, ops::element_count(tensors[tensor].shape)}; }

  void require(size_t count) const {
    if (tensors.size() == count) return;
    collective.refuse(ErrorCode::kInvalidArgument, "it takes ", count, " ", name, count == 1 ? "" : "s",
                      " on this rank, not ", tensors.size(), ".");
  }

  /// Each tensor is a part for every member.
  void repeat() const {
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor)
      parts.insert(parts.end(), members, whole(tensor));
  }

  /// One tensor, for the member at `place` alone.
  void address(size_t place) const {
    require(1);
    parts.resize(members);
    parts[place] = whole(0);
  }

  void leave_empty() const {
    require(0);
    parts.resize(members);
  }

  /// Every member gets a part of its own, `rounds` times.
  void divide(size_t rounds) const {
    if (splits) return split();
    if (tensors.size() != rounds) require(rounds * members);
    const auto cuts = static_cast<int64_t>(tensors.size() == rounds ? members : 1);
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      const int64_t count = whole(tensor).count;
      if (count % cuts != 0) {
        collective.refuse(ErrorCode::kInvalidArgument, "the ", name, " has ", count,
                          " elements, which do not divide among ", members, " ranks.");
      }
      for (int64_t cut = 0; cut < cuts; ++cut) parts.push_back({tensor, cut * (count / cuts), count / cuts});
    }
  }

  void split() const {
    require(1);
    const int64_t total = whole(0).count;
    int64_t offset = 0;
    for (const int64_t count : splits.value()) {
      if (count < 0 || count > total - offset) break;
      parts.push_back({0, offset, count});
      offset += count;
    }
    if (parts.size() == members && splits.value().size() == members && offset == total) return;
    collective.refuse(ErrorCode::kInvalidArgument, "the ", name, " is split into ", bracketed(splits.value()),
                      " elements, but it needs ", members, " counts, none negative, that sum to ", total,
                      ".");
  }
};

void cut_sides(Kind kind, const Side& in, const Side& out, size_t self, size_t root) {
  if (kind == Kind::kAllgather) {
    in.repeat();
    out.divide(in.tensors.size());
  } else if (kind == Kind::kReducescatter) {
    in.divide(out.tensors.size());
    out.repeat();
  } else if (kind == Kind::kAlltoall) {
    in.divide(1);
    out.divide(1);
  } else {
    const Side& of_all = kind == Kind::kGather ? in : out;
    const Side& of_root = kind == Kind::kGather ? out : in;
    of_all.address(root);
    self == root ? of_root.divide(1) : of_root.leave_empty();
  }
}

/// Describes the `round`th part of each member.
TensorSpec describe_round(const Side& in, const Side& out, size_t round, size_t self, size_t root) {
  const Collective& collective = in.collective;
  const auto sent = std::span(in.parts).subspan(round * in.members, in.members);
  const auto received = std::span(out.parts).subspan(round * in.members, in.members);
  if (sent[self].count != received[self].count) {
    collective.refuse(ErrorCode::kInvalidArgument, "this rank's own part has ", sent[self].count,
                      " elements in the input, but ", received[self].count, " in the output.");
  }
  const Tensor& model = in.tensors.empty() ? out.tensors[0] : in.tensors[sent[0].tensor];
  const Tensor& first = in.tensors.empty() ? model : in.tensors[0];
  const auto fits = [&](const Side& side, const Part& part) {
    return side.tensors.empty() || (side.tensors[part.tensor].dtype == model.dtype &&
                                    side.tensors[part.tensor].device == first.device);
  };
  const int64_t size = std::max(sent[root].count, received[root].count);
  const auto usual = [&](size_t from, size_t to) {
    return carries(collective.kind, static_cast<int>(from), static_cast<int>(to), static_cast<int>(root))
               ? size
               : 0;
  };
  bool is_even = true;
  for (size_t member = 0; member < in.members; ++member) {
    if (!fits(in, sent[member]) || !fits(out, received[member])) {
      collective.refuse(ErrorCode::kInvalidArgument, "its inputs and outputs need one dtype and one device.");
    }
    is_even =
        is_even && sent[member].count == usual(self, member) && received[member].count == usual(member, self);
  }
  if (is_even) return {model.dtype, model.device, {size}};
  TensorSpec spec{model.dtype, model.device, {kAnyRows}};
  for (const Part& part : sent) spec.counts.push_back(part.count);
  for (const Part& part : received) spec.counts.push_back(part.count);
  return spec;
}

}  // namespace

std::vector<TensorSpec> plan_parts(const Collective& collective, const ProcessSet& set, int rank,
                                   Operation& operation) {
  if (collective.kind != Kind::kAlltoall && (collective.splits || collective.received_splits)) {
    collective.refuse(ErrorCode::kInvalidArgument, "it takes no splits. Pass one tensor for each member.");
  }
  const auto members = static_cast<size_t>(set.members.size());
  const auto self = static_cast<size_t>(set.place_of(rank));
  const size_t root = has_root(collective.kind) ? set.place_of(collective.root) : self;
  const Side in{collective, "input", collective.inputs, collective.splits, operation.sent, members};
  const Side out{collective,         "output", collective.outputs, collective.received_splits,
                 operation.received, members};
  cut_sides(collective.kind, in, out, self, root);
  std::vector<TensorSpec> specs;
  specs.reserve(operation.sent.size() / members);
  for (size_t round = 0; round < operation.sent.size() / members; ++round) {
    specs.push_back(describe_round(in, out, round, self, root));
  }
  return specs;
}

}  // namespace hvd::core
