#include "ops/mpi/int8_allreduce.h"

#include "ops/cpu/int8.h"
#include "ops/residual.h"

namespace hvd::ops::mpi {
namespace {

/// Long enough for the processor's prefetching, and short enough to fit the smallest message.
constexpr size_t kStripeElements = 8 * cpu::kInt8Block;

/// Scatters the tensors that have only a few stripes over the members.
size_t first_owner(size_t count, size_t members) { return (count * 0x9e3779b97f4a7c15U >> 32) % members; }

}  // namespace

Int8Allreduce::Int8Allreduce(Context& context, std::span<const int> ranks, std::span<const Int8Piece> pieces,
                             DType dtype)
    : context_(context),
      ranks_(ranks),
      dtype_(dtype),
      self_(std::ranges::find(ranks, context.comm.rank) - ranks.begin()),
      part_(context.pipelining.part_size(ranks.size())) {
  for (const Int8Piece& piece : pieces) {
    const size_t count = piece.size / size_of(dtype);
    size_t owner = first_owner(count, ranks.size());
    for (size_t start = 0; start < count; start += kStripeElements, owner = (owner + 1) % ranks.size()) {
      add({&piece, start, std::min(kStripeElements, count - start), owner});
    }
  }
}

void Int8Allreduce::add(const Stripe& stripe) {
  const size_t size = cpu::int8_size(stripe.count);
  if (segments_.empty() || segments_.back().room[stripe.owner] + size > part_) {
    const size_t offset = segments_.empty() ? 0 : segments_.back().bytes.end();
    segments_.push_back({.bytes = {offset, 0}, .room = std::vector<size_t>(ranks_.size())});
  }
  Plan& plan = segments_.back();
  plan.bytes.size += stripe.count * size_of(dtype_);
  plan.stripes.push_back(stripe);
  plan.room[stripe.owner] += size;
}

void Int8Allreduce::run(const Reduction& reduction, const Stages& stages) {
  // Scaling first keeps a residual's meaning when the number of ranks changes.
  factor_ = static_cast<float>(reduction.prescale * reduction.postscale / reduction.divisor);
  Window window(context_, part_ * ranks_.size());
  pipeline(
      context_.pipelining, segments_.size(),
      [&](size_t index) {
        call(stages.before, segments_[index].bytes);
        send_to_owners(segments_[index], window[index]);
      },
      [&](size_t index) { send_sums(segments_[index], window.settled(index)); },
      [&](size_t index) {
        decode(segments_[index], window.settled(index));
        call(stages.after, segments_[index].bytes);
      });
}

void Int8Allreduce::follow(const Stages& stages) const {
  pipeline(
      context_.pipelining, segments_.size(), [&](size_t index) { stages.before(segments_[index].bytes); },
      [](size_t) {}, [&](size_t index) { stages.after(segments_[index].bytes); });
}

std::byte* Int8Allreduce::encode(const Stripe& stripe, std::span<const std::byte*> addends,
                                 std::byte* out) const {
  const Int8Piece& piece = *stripe.piece;
  const size_t width = size_of(dtype_);
  float* residual =
      piece.residual != nullptr ? piece.residual->values(piece.size / width) + stripe.start : nullptr;
  // The processor does not foresee the jump to the owner's next stripe.
  size_t ahead = ranks_.size() * kStripeElements;
  if (stripe.start + ahead + stripe.count > piece.size / width) ahead = 0;
  return cpu::encode_int8({dtype_, piece.in + stripe.start * width, stripe.count, factor_, residual, ahead},
                          addends, out);
}

void Int8Allreduce::send_to_owners(const Plan& plan, Segment& segment) const {
  std::vector<size_t> lengths(ranks_.size());
  for (const Stripe& stripe : plan.stripes) {
    if (stripe.owner == self_) continue;
    std::byte* message = segment.outbox + stripe.owner * part_;
    lengths[stripe.owner] = encode(stripe, {}, message + lengths[stripe.owner]) - message;
  }
  for (size_t distance = 1; distance < ranks_.size(); ++distance) {
    const size_t peer = (self_ + distance) % ranks_.size();
    segment.transfers.receive(ranks_[peer], Tag::kScatter, {segment.inbox + peer * part_, plan.room[self_]});
    segment.transfers.send(ranks_[peer], Tag::kScatter, {segment.outbox + peer * part_, lengths[peer]});
  }
}

/// The sums go into this member's own part of the inbox, where `decode` finds them beside the others'.
void Int8Allreduce::send_sums(const Plan& plan, Segment& segment) const {
  std::vector<const std::byte*> addends;
  for (size_t peer = 0; peer < ranks_.size(); ++peer) {
    if (peer != self_) addends.push_back(segment.inbox + peer * part_);
  }
  std::byte* const message = segment.inbox + self_ * part_;
  std::byte* end = message;
  for (const Stripe& stripe : plan.stripes) {
    if (stripe.owner == self_) end = encode(stripe, addends, end);
  }
  for (size_t distance = 1; distance < ranks_.size(); ++distance) {
    const size_t peer = (self_ + distance) % ranks_.size();
    segment.transfers.receive(ranks_[peer], Tag::kGather, {segment.inbox + peer * part_, plan.room[peer]});
    segment.transfers.send(ranks_[peer], Tag::kGather, {message, end});
  }
}

void Int8Allreduce::decode(const Plan& plan, const Segment& segment) const {
  std::vector<const std::byte*> sums(ranks_.size());
  for (size_t member = 0; member < sums.size(); ++member) sums[member] = segment.inbox + member * part_;
  for (const Stripe& stripe : plan.stripes) {
    const Int8Piece& piece = *stripe.piece;
    std::byte* out = piece.out + stripe.start * size_of(dtype_);
    const bool is_finite = cpu::decode_int8(sums[stripe.owner], dtype_, out, stripe.count);
    if (!is_finite && piece.residual != nullptr) piece.residual->note_overflow();
  }
}

}  // namespace hvd::ops::mpi
