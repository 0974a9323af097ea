#include "core/engine/part_executor.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "core/engine/collective.h"
#include "core/engine/scratch.h"
#include "core/negotiation/validation.h"
#include "ops/footprint.h"

namespace hvd::core {
namespace {

using ops::Bytes;
using ops::ConstBytes;

/// Puts parts that are in the set's order into that of its backends, which is by rank.
template <class Span>
void sort_by_rank(std::vector<Span>& parts, const SetContext& set) {
  if (std::ranges::is_sorted(set.order)) return;
  const std::vector<Span> by_place = parts;
  for (size_t place = 0; place < parts.size(); ++place) {
    parts[set.members.position_of(set.order[place])] = by_place[place];
  }
}

bool share_bytes(ConstBytes a, ConstBytes b) {
  return !a.empty() && !b.empty() && std::less()(a.data(), b.data() + b.size()) &&
         std::less()(b.data(), a.data() + a.size());
}

/// One call of a backend. Its parts are in the set's order, and are empty until they are given.
class Exchange {
 public:
  explicit Exchange(const Target& target)
      : scratch(target.memory), in(target.set.members.size()), out(in.size()), target_(target) {}

  Scratch scratch;
  std::vector<ConstBytes> in;
  std::vector<Bytes> out;

  ConstBytes read(const Tensor& tensor) { return {scratch.readable(tensor), tensor.size_bytes()}; }
  Bytes write(const Tensor& tensor) { return {scratch.writable(tensor), tensor.size_bytes()}; }
  size_t self() const { return target_.set.place_of(target_.set.rank); }

  /// An allgather sends only this rank's part of `in`, and a reduction fills only this rank's part of `out`.
  void run(const Request& request, DType dtype) {
    const size_t own = self();
    if (request.kind == Kind::kAllgather) {
      separate(own, own);
      sort_by_rank(out, target_.set);
      target_.backend.allgather(in[own], out);
    } else {
      for (size_t place = 0; place < in.size(); ++place) separate(place, own);
      const Bytes result = out[own];
      sort_by_rank(in, target_.set);
      sort_by_rank(out, target_.set);
      reduces(request.kind)
          ? target_.backend.reducescatter(in, result, reduction_for(request, dtype, target_.set))
          : send_parts(request);
    }
    scratch.write_back();
  }

 private:
  void send_parts(const Request& request) const {
    if (!has_root(request.kind)) return target_.backend.alltoall(in, out);
    const int root = target_.set.members.position_of(request.target);
    request.kind == Kind::kGather ? target_.backend.gather(in, out, root)
                                  : target_.backend.scatter(in, out, root);
  }

  /// Copies an input that an output would overwrite. A backend can leave only this rank's own part in place.
  void separate(size_t place, size_t own) {
    ConstBytes& part = in[place];
    const auto overwrites = [&](const Bytes& output) {
      const bool is_own = place == own && output.data() == out[own].data() && output.data() == part.data();
      return !is_own && share_bytes(part, output);
    };
    if (std::ranges::none_of(out, overwrites)) return;
    const Tensor bytes{.data = const_cast<std::byte*>(part.data()),
                       .dtype = DType::kUInt8,
                       .device = target_.device,
                       .shape = {std::ssize(part)}};
    part = {scratch.copy(bytes, {}), part.size()};
  }

  const Target& target_;
};

/// The inputs of a grouped call. They travel one after the other, so any that an earlier output would
/// overwrite is copied first.
class GroupInputs {
 public:
  GroupInputs(const Operation& operation, const Target& target)
      : inputs_(operation.inputs), scratch_(target.memory) {
    std::vector<ops::Footprint> written;
    for (size_t i = 1; i < operation.outputs.size(); ++i) {
      written.emplace_back(operation.outputs[i - 1]);
      const ops::Footprint input(inputs_[i]);
      const auto overwrites = [&](const ops::Footprint& output) { return may_overlap(input, output); };
      if (std::ranges::any_of(written, overwrites)) copies_[i] = scratch_.copy(inputs_[i], {});
    }
  }

  ConstBytes read(size_t index, Exchange& exchange) const {
    const auto copy = copies_.find(index);
    if (copy == copies_.end()) return exchange.read(inputs_[index]);
    return {copy->second, inputs_[index].size_bytes()};
  }

 private:
  std::span<const Tensor> inputs_;
  Scratch scratch_;
  std::map<size_t, const std::byte*> copies_;
};

/// Cuts a row-major tensor's memory into runs of `rows[m]` rows.
template <class Span>
void cut(Span whole, const TensorSpec& spec, std::span<const int64_t> rows, std::vector<Span>& parts) {
  const auto row_size =
      static_cast<size_t>(ops::element_count(std::span(spec.shape).subspan(1))) * size_of(spec.dtype);
  for (size_t member = 0; member < rows.size(); ++member) {
    parts[member] = whole.first(static_cast<size_t>(rows[member]) * row_size);
    whole = whole.subspan(parts[member].size());
  }
}

/// Cuts a list of counts into one equal part for each member, in the order of the set's backend.
template <class Span>
std::vector<Span> cut_counts(std::vector<int64_t>& counts, const SetContext& set) {
  std::vector<Span> parts(set.members.size());
  const Span whole = std::as_writable_bytes(std::span(counts));
  const size_t size = whole.size() / parts.size();
  for (size_t member = 0; member < parts.size(); ++member) parts[member] = whole.subspan(member * size, size);
  sort_by_rank(parts, set);
  return parts;
}

Shape with_rows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

/// Allocates the operation's results, unless the caller has given outputs. Result i has `rows_of(i)` rows.
/// `operation` is null on a rank in join().
///
/// A GPU may be full, so its members then tell each other before any data moves. If one has no room, the
/// operation fails on all, and this returns false.
template <class RowsOf>
bool allocate_results(Operation* operation, const RowsOf& rows_of, const Target& target) {
  std::array<int64_t, 1> is_full{};
  const size_t count = operation != nullptr && operation->outputs.empty() ? operation->inputs.size() : 0;
  for (size_t i = 0; i < count && is_full[0] == 0; ++i) {
    const TensorSpec& spec = operation->key.request->tensors[i];
    auto result = target.memory.allocate_result(spec.dtype, with_rows(spec.shape, rows_of(i)));
    if (result) operation->results.push_back(std::move(*result));
    is_full[0] = result ? 0 : 1;
  }
  if (target.device == Device::kCpu) return true;

  const SetContext& set = target.set;
  std::vector<int64_t> answers(set.members.size());
  set.backend->allgather(std::as_bytes(std::span(is_full)), cut_counts<Bytes>(answers, set));
  RankSet full;
  for (const int rank : set.members.to_vector()) {
    if (answers[set.place_of(rank)] != 0) full.add(rank);
  }
  if (full.empty()) return true;
  if (operation == nullptr) return false;
  operation->results.clear();
  operation->error.emplace(ErrorCode::kOutOfMemory, describe_lack_of_memory(operation->key, full));
  return false;
}

/// The memory for a result of `rows` rows. A rank in join() drops it. If the caller's output does not fit,
/// the operation fails on this rank alone, and still takes part, since the others rely on it.
Bytes place_result(Operation& operation, size_t index, int64_t rows, Exchange& exchange) {
  if (!operation.results.empty()) return exchange.write(operation.results[index].view);
  if (!operation.outputs.empty()) {
    const Tensor& output = operation.outputs[index];
    if (output.shape[0] == rows) return exchange.write(output);
    operation.error.emplace(ErrorCode::kInvalidArgument, cat(operation.key.label(), ": the result has ", rows,
                                                             " rows, but its output has ", output.shape[0],
                                                             ". Pass one that fits, or none."));
  }
  const TensorSpec& spec = operation.key.request->tensors[index];
  const Tensor& dropped = exchange.scratch.allocate(spec.dtype, with_rows(spec.shape, rows));
  return {dropped.data, dropped.size_bytes()};
}

int64_t sum_of(std::span<const int64_t> rows) { return std::reduce(rows.begin(), rows.end()); }

/// An allgather or a gather. Row counts travel here, not in the negotiation, so a request stays cached when
/// they change.
void gather_rows(const Task& task, const Target& target) {
  const Request& request = task.request();
  const SetContext& set = target.set;
  const size_t tensors = request.tensors.size();
  const auto members = static_cast<size_t>(set.members.size());
  std::vector<int64_t> own_rows(tensors);
  for (size_t i = 0; task.operation != nullptr && i < tensors; ++i)
    own_rows[i] = task.operation->inputs[i].shape[0];
  std::vector<int64_t> all_rows(members * tensors);
  set.backend->allgather(std::as_bytes(std::span(own_rows)), cut_counts<Bytes>(all_rows, set));

  std::optional<Operation> joined;  // Takes the results of a rank in join().
  if (task.operation == nullptr) joined.emplace().key = task.decision->key;
  Operation& operation = joined ? *joined : *task.operation;
  const bool is_gather = request.kind == Kind::kGather;
  const bool receives = !is_gather || request.target == set.rank;
  std::vector<int64_t> rows(members);
  const auto count_rows = [&](size_t i) {
    for (size_t member = 0; receives && member < members; ++member)
      rows[member] = all_rows[member * tensors + i];
    return sum_of(rows);
  };
  if (!allocate_results(task.operation, count_rows, target)) return;
  const GroupInputs inputs(operation, target);
  for (size_t i = 0; i < tensors; ++i) {
    Exchange exchange(target);
    if (!joined) exchange.in[set.place_of(is_gather ? request.target : set.rank)] = inputs.read(i, exchange);
    if (receives)
      cut(place_result(operation, i, count_rows(i), exchange), request.tensors[i], rows, exchange.out);
    exchange.run(request, request.tensors[i].dtype);
  }
}

/// How many rows each member has for this one, in an alltoall or a scatter.
std::vector<int64_t> exchange_splits(Operation& operation, const SetContext& set) {
  const Request& request = *operation.key.request;
  std::vector<int64_t> rows(operation.splits.size());
  if (request.kind == Kind::kAlltoall) {
    set.backend->alltoall_uniform(cut_counts<ConstBytes>(operation.splits, set),
                                  cut_counts<Bytes>(rows, set));
    return rows;
  }
  std::vector<int64_t> of_root = operation.splits;
  const Bytes bytes = std::as_writable_bytes(std::span(of_root));
  set.backend->broadcast(std::array{ops::Piece{bytes.data(), bytes.data(), bytes.size()}},
                         set.members.position_of(request.target));
  rows[set.place_of(request.target)] = of_root[set.place_of(set.rank)];
  return rows;
}

/// An alltoall or a scatter.
void scatter_rows(Operation& operation, const Target& target) {
  const Request& request = *operation.key.request;
  const TensorSpec& spec = request.tensors[0];
  const std::vector<int64_t>& rows = operation.received_splits = exchange_splits(operation, target.set);
  const auto count_rows = [&](size_t /*index*/) { return sum_of(rows); };
  if (!allocate_results(&operation, count_rows, target)) return;
  Exchange exchange(target);
  cut(exchange.read(operation.inputs[0]), spec, operation.splits, exchange.in);
  cut(place_result(operation, 0, sum_of(rows), exchange), spec, rows, exchange.out);
  exchange.run(request, spec.dtype);
}

void reducescatter_rows(Operation& operation, const Target& target) {
  const Request& request = *operation.key.request;
  const SetContext& set = target.set;
  const auto shares_of = [&](size_t i) {
    return share_rows(request.tensors[i].shape[0], set.members.size());
  };
  const auto count_rows = [&](size_t i) { return shares_of(i)[set.place_of(set.rank)]; };
  if (!allocate_results(&operation, count_rows, target)) return;
  const GroupInputs inputs(operation, target);
  for (size_t i = 0; i < request.tensors.size(); ++i) {
    const TensorSpec& spec = request.tensors[i];
    const std::vector<int64_t> rows = shares_of(i);
    Exchange exchange(target);
    cut(inputs.read(i, exchange), spec, rows, exchange.in);
    exchange.out[exchange.self()] = place_result(operation, i, rows[exchange.self()], exchange);
    exchange.run(request, spec.dtype);
  }
}

void reduce_to_root(const Operation& operation, const Target& target) {
  const Request& request = *operation.key.request;
  const int root = target.set.place_of(request.target);
  const GroupInputs inputs(operation, target);
  for (size_t i = 0; i < request.tensors.size(); ++i) {
    Exchange exchange(target);
    exchange.in[root] = inputs.read(i, exchange);
    if (!operation.only_reads) exchange.out[root] = exchange.write(operation.output(i));
    exchange.run(request, request.tensors[i].dtype);
  }
}

void pass_message(const Task& send, const Task& receive, const Target& target) {
  const int sender = target.set.place_of(static_cast<int>(send.decision->value));
  const int receiver = target.set.place_of(send.request().target);
  Exchange exchange(target);
  if (send.operation != nullptr) exchange.in[receiver] = exchange.read(send.operation->inputs[0]);
  if (receive.operation != nullptr) exchange.out[sender] = exchange.write(receive.operation->inputs[0]);
  exchange.run(send.request(), send.request().tensors[0].dtype);
}

/// `locate` gives a tensor's flat memory. It is called once for each, since the parts of one are adjacent.
template <class Span, class Locate>
void find_parts(std::span<const Operation::Part> parts, std::span<const Tensor> tensors, const Locate& locate,
                std::vector<Span>& found) {
  const Tensor* current = nullptr;
  Span whole;
  for (size_t member = 0; member < found.size(); ++member) {
    const Operation::Part& part = parts[member];
    if (part.count == 0) continue;
    const Tensor& tensor = tensors[part.tensor];
    if (std::exchange(current, &tensor) != &tensor) whole = locate(tensor);
    found[member] = whole.subspan(part.offset * size_of(tensor.dtype), part.count * size_of(tensor.dtype));
  }
}

void exchange_planned_parts(const Operation& operation, const Target& target) {
  const Request& request = *operation.key.request;
  for (size_t round = 0; round < request.tensors.size(); ++round) {
    Exchange exchange(target);
    const size_t first = round * exchange.in.size();
    find_parts(
        std::span(operation.sent).subspan(first), operation.inputs,
        [&](const Tensor& tensor) { return exchange.read(tensor); }, exchange.in);
    find_parts(
        std::span(operation.received).subspan(first), operation.outputs,
        [&](const Tensor& tensor) { return exchange.write(tensor); }, exchange.out);
    exchange.run(request, request.tensors[round].dtype);
  }
}

}  // namespace

void execute_in_parts(std::span<const Task> tasks, const Target& target) {
  const Task& task = tasks.front();
  const Kind kind = task.request().kind;
  if (kind == Kind::kSend) return pass_message(task, tasks.back(), target);
  if (kind == Kind::kReduce) return reduce_to_root(*task.operation, target);
  if (task.request().flat) return exchange_planned_parts(*task.operation, target);
  if (kind == Kind::kAllgather || kind == Kind::kGather) return gather_rows(task, target);
  if (kind == Kind::kReducescatter) return reducescatter_rows(*task.operation, target);
  scatter_rows(*task.operation, target);
}

}  // namespace hvd::core
