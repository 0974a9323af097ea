#include "core/engine/fast_path.h"

#include <numeric>
#include <utility>

#include "core/negotiation/codec.h"
#include "ops/cpu/kernels.h"

namespace hvd::core {
namespace {

using ops::Extent;

constexpr size_t kCacheLine = 64;

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

bool is_shifted(const Tensor& input, const Tensor& output) {
  const auto [low, high] =
      std::minmax({reinterpret_cast<uintptr_t>(input.data), reinterpret_cast<uintptr_t>(output.data)});
  return low != high && high - low < input.size_bytes();
}

/// Whether the operation's tensors are simple enough to do without the executor.
bool can_carry(const Operation& operation, const SetContext& set) {
  const Request& request = *operation.key.request;
  if (request.kind > Kind::kReducescatter || operation.inputs.size() != 1) return false;
  if (request.op == ReduceOp::kAdasum || request.prescale != 1.0 || !operation.skipped.empty()) return false;
  if (!operation.inputs[0].strides.empty()) return false;
  if (request.kind == Kind::kBroadcast && !operation.splits.empty()) return false;
  if (keeps_shape(request.kind))
    return operation.output(0).strides.empty() && !is_shifted(operation.inputs[0], operation.output(0));
  return operation.outputs.empty() && !request.flat && !set.is_group();
}

size_t row_size_of(const Tensor& tensor) {
  return static_cast<size_t>(ops::element_count(std::span(tensor.shape).subspan(1))) * size_of(tensor.dtype);
}

/// The rows of an alltoall's input that go to `member`.
Extent split_for(const int64_t* splits, size_t member) {
  return {static_cast<size_t>(std::reduce(splits, splits + member)), static_cast<size_t>(splits[member])};
}

/// The rows of a reducescatter's input that `member` gets, as `share_rows` deals them.
Extent share_for(const Tensor& input, size_t member, size_t members) {
  const auto rows = static_cast<size_t>(input.shape[0]);
  return {member * (rows / members) + std::min(member, rows % members),
          rows / members + (member < rows % members ? 1 : 0)};
}

Extent in_bytes(Extent rows, const Tensor& tensor) {
  const size_t row_size = row_size_of(tensor);
  return {rows.offset * row_size, rows.size * row_size};
}

/// The bytes of the input that no other rank reads.
Extent kept_part(const Operation& operation, const SetContext& set) {
  const Request& request = *operation.key.request;
  const Tensor& input = operation.inputs[0];
  if (request.kind == Kind::kAlltoall) return in_bytes(split_for(operation.splits.data(), set.rank), input);
  if (request.kind == Kind::kReducescatter)
    return in_bytes(share_for(input, set.rank, set.members.size()), input);
  return {0, request.kind == Kind::kBroadcast && request.target != set.rank ? input.size_bytes() : 0};
}

std::byte* add_result(Operation& operation, size_t rows) {
  const Tensor& input = operation.inputs[0];
  Shape shape = input.shape;
  shape[0] = static_cast<int64_t>(rows);
  return operation.results.emplace_back(input.dtype, std::move(shape)).view.data;
}

}  // namespace

bool FastPath::serves(const Operation& operation) {
  const Request& request = *operation.key.request;
  const auto is_even = [](const TensorSpec& spec) { return spec.counts.empty(); };
  return operation.is_blocking && !operation.events && operation.state == Operation::State::kPending &&
         (request.kind <= Kind::kOrderedBarrier || request.kind == Kind::kBarrier) &&
         std::ranges::all_of(request.tensors, is_even);
}

bool FastPath::offer(ops::Bytes buffer, const Operation& operation, const SetContext& set) {
  describe(operation.key, description_);
  const Kind kind = operation.key.request->kind;
  const size_t counts = kind == Kind::kAllgather ? 1 : operation.splits.size();
  rows_offset_ = round_up(1 + description_.size(), sizeof(int64_t));
  payload_offset_ = round_up(rows_offset_ + counts * sizeof(int64_t), 16);
  if (payload_offset_ > buffer.size()) return false;
  const size_t size = operation.size_bytes();
  has_payloads_ = payload_offset_ + size <= buffer.size() && can_carry(operation, set);
  buffer[0] = std::byte{has_payloads_};
  std::memcpy(&buffer[1], description_.data(), description_.size());
  if (!has_payloads_) return true;

  const Tensor& input = operation.inputs[0];
  const int64_t* rows = kind == Kind::kAllgather ? input.shape.data() : operation.splits.data();
  std::copy_n(rows, counts, reinterpret_cast<int64_t*>(buffer.data() + rows_offset_));
  const Extent kept = kept_part(operation, set);
  std::byte* payload = buffer.data() + payload_offset_;
  ops::cpu::copy(input.data, payload, kept.offset);
  ops::cpu::copy(input.data + kept.end(), payload + kept.end(), size - kept.end());
  return true;
}

/// No description begins with another one, so the bytes behind it do not matter.
bool FastPath::compare(const ops::shm::Exchanger& exchanger, const SetContext& set) {
  offers_.resize(set.members.size());
  for (size_t rank = 0; rank < offers_.size(); ++rank) {
    const std::byte* offer = offers_[rank] = exchanger.offer_of(rank);
    if (std::memcmp(offer + 1, description_.data(), description_.size()) != 0) return false;
    has_payloads_ = has_payloads_ && offer[0] != std::byte{0};
  }
  return true;
}

const int64_t* FastPath::rows_of(size_t rank) const {
  return reinterpret_cast<const int64_t*>(offers_[rank] + rows_offset_);
}

Extent FastPath::part_from(size_t rank, const Operation& operation, size_t self) const {
  const Request& request = *operation.key.request;
  const Tensor& input = operation.inputs[0];
  switch (request.kind) {
    case Kind::kAllgather: return in_bytes(split_for(rows_of(rank), 0), input);
    case Kind::kAlltoall: return in_bytes(split_for(rows_of(rank), self), input);
    case Kind::kReducescatter: return in_bytes(share_for(input, self, offers_.size()), input);
    case Kind::kBroadcast: return {0, std::cmp_equal(rank, request.target) ? input.size_bytes() : 0};
    default: return {0, input.size_bytes()};
  }
}

/// An allgather or an alltoall.
void FastPath::join_rows(Operation& operation, size_t self) {
  const bool is_alltoall = operation.key.request->kind == Kind::kAlltoall;
  size_t total = 0;
  if (is_alltoall) operation.received_splits.resize(offers_.size());
  for (size_t rank = 0; rank < offers_.size(); ++rank) {
    const int64_t rows = rows_of(rank)[is_alltoall ? self : 0];
    total += static_cast<size_t>(rows);
    if (is_alltoall) operation.received_splits[rank] = rows;
  }
  std::byte* out = add_result(operation, total);
  for (size_t rank = 0; rank < offers_.size(); ++rank) {
    const Extent part = part_from(rank, operation, self);
    ops::cpu::copy(payloads_[rank] + part.offset, out, part.size);
    out += part.size;
  }
}

void FastPath::execute(Operation& operation, const SetContext& set) {
  const Request& request = *operation.key.request;
  const Tensor& input = operation.inputs[0];
  const auto self = static_cast<size_t>(set.rank);
  payloads_.resize(offers_.size());
  for (size_t rank = 0; rank < offers_.size(); ++rank)
    payloads_[rank] = rank == self ? input.data : offers_[rank] + payload_offset_;
  if (request.kind == Kind::kBroadcast) {
    ops::cpu::copy(payloads_[request.target], operation.output(0).data, input.size_bytes());
  } else if (reduces(request.kind)) {
    const Extent part = part_from(self, operation, self);
    std::byte* out = request.kind == Kind::kAllreduce
                         ? operation.output(0).data
                         : add_result(operation, share_for(input, self, offers_.size()).size);
    ops::cpu::reduce(reduction_for(request, input.dtype, set), payloads_, part.offset, out, part.size);
  } else {
    join_rows(operation, self);
  }
  if (offers_.size() != 2) return;
  // The peer still reads the first cache line of its own offer.
  const Extent read = part_from(1 - self, operation, self);
  ops::shm::make_dirty(read.within({kCacheLine, read.size}).of(offers_[1 - self] + payload_offset_));
}

}  // namespace hvd::core
