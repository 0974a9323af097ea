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

Int8Allreduce::Int8Allreduce(Context& context, std::span<const int> ranks, size_t hosts,
                             std::span<const Int8Piece> pieces, DType dtype)
    : context_(context),
      ranks_(ranks),
      dtype_(dtype),
      self_(std::ranges::find(ranks, context.comm.rank) - ranks.begin()),
      part_(context.pipelining.part_size(ranks.size())),
      has_many_hosts_(hosts >= kManyHosts) {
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

Stages Int8Allreduce::stages(const std::function<void(Extent)>& before,
                             const std::function<void(Extent)>& after) const {
  return {segments_.size(), has_many_hosts_ ? BruckRounds::kDepth : 2 * context_.pipelining.lag,
          [this, before](size_t index) { before(segments_[index].bytes); },
          [this, after](size_t index) { after(segments_[index].bytes); }};
}

void Int8Allreduce::run(const Reduction& reduction, Stages& stages) {
  // Scaling first keeps a residual's meaning when the number of ranks changes.
  factor_ = static_cast<float>(reduction.prescale * reduction.postscale / reduction.divisor);
  has_many_hosts_ ? run_in_rounds(stages) : run_pairwise(stages);
}

void Int8Allreduce::run_pairwise(Stages& stages) const {
  Window window(context_, part_ * ranks_.size());
  pipeline(
      context_.pipelining.lag, segments_.size(),
      [&](size_t index) {
        stages.before(index);
        send_to_owners(segments_[index], window[index]);
      },
      [&](size_t index) { send_sums(segments_[index], window.settled(index)); },
      [&](size_t index) {
        std::vector<const std::byte*> sums(ranks_.size(), window.settled(index).inbox);
        for (size_t member = 0; member < sums.size(); ++member) sums[member] += member * part_;
        decode(segments_[index], std::move(sums));
        stages.after(index);
      });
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

void Int8Allreduce::decode(const Plan& plan, std::vector<const std::byte*> sums) const {
  for (const Stripe& stripe : plan.stripes) {
    const Int8Piece& piece = *stripe.piece;
    std::byte* out = piece.out + stripe.start * size_of(dtype_);
    const bool is_finite = cpu::decode_int8(sums[stripe.owner], dtype_, out, stripe.count);
    if (!is_finite && piece.residual != nullptr) piece.residual->note_overflow();
  }
}

/// One segment on its way through Bruck's rounds. A message has a record for each of some owners: its length,
/// and then that owner's stripes. Each round has its own room in the inbox, since its records are needed
/// later.
class Int8Allreduce::Relay {
 public:
  using Length = uint32_t;

  static size_t record_room(const Int8Allreduce& whole) { return sizeof(Length) + whole.part_; }

  Relay(const Int8Allreduce& whole, const Plan& plan, Segment& segment)
      : whole_(whole), plan_(plan), segment_(segment), owners_(whole.ranks_.size()) {
    for (const Stripe& stripe : plan.stripes) owners_[stripe.owner].stripes.push_back(&stripe);
  }

  void post(const BruckRounds::Round& round) {
    const Tag tag = round.reduces ? Tag::kScatter : Tag::kGather;
    for_each_message(round, round.first_received, [&](size_t offset, std::span<const size_t> owners) {
      segment_.transfers.receive(whole_.ranks_[round.from], tag,
                                 {segment_.inbox + offset, owners.size() * record_room(whole_)});
    });
    for_each_message(round, round.first_sent, [&](size_t offset, std::span<const size_t> owners) {
      std::byte* end = segment_.outbox + offset;
      for (const size_t owner : owners) {
        std::byte* const start = end + sizeof(Length);
        end = round.reduces ? encode(owner, start) : std::ranges::copy(owners_[owner].sum, start).out;
        const auto length = static_cast<Length>(end - start);
        std::memcpy(start - sizeof(length), &length, sizeof(length));
      }
      segment_.transfers.send(whole_.ranks_[round.to], tag, {segment_.outbox + offset, end});
    });
  }

  void take(const BruckRounds::Round& round) {
    for_each_message(round, round.first_received, [&](size_t offset, std::span<const size_t> owners) {
      for (const size_t owner : owners) {
        Length length = 0;
        std::memcpy(&length, segment_.inbox + offset, sizeof(length));
        const ConstBytes record{segment_.inbox + offset + sizeof(length), length};
        if (round.reduces) owners_[owner].addends.push_back(record.data());
        owners_[owner].sum = record;
        offset += sizeof(length) + length;
      }
    });
    if (round.reduces && round.distance == 1)
      owners_[whole_.self_].sum = {segment_.spare, encode(whole_.self_, segment_.spare)};
  }

  void decode() const {
    std::vector<const std::byte*> sums(owners_.size());
    std::ranges::transform(owners_, sums.begin(), [](const Owner& owner) { return owner.sum.data(); });
    whole_.decode(plan_, std::move(sums));
  }

 private:
  struct Owner {
    std::vector<const Stripe*> stripes;
    std::vector<const std::byte*> addends;
    /// The last record that came, which in the end is the owner's own.
    ConstBytes sum;
  };

  std::byte* encode(size_t owner, std::byte* out) {
    for (const Stripe* stripe : owners_[owner].stripes)
      out = whole_.encode(*stripe, owners_[owner].addends, out);
    return out;
  }

  /// Calls `visit(offset, owners)` for the round's messages, which leave out the owners that have no stripe.
  template <class Visit>
  void for_each_message(const BruckRounds::Round& round, size_t first, const Visit& visit) const {
    std::vector<size_t> owners;
    for (size_t owner = first; owner < first + round.count; ++owner) {
      if (!owners_[owner % owners_.size()].stripes.empty()) owners.push_back(owner % owners_.size());
    }
    const size_t most = whole_.context_.pipelining.message_size / whole_.part_;
    for (size_t start = 0; start < owners.size(); start += most) {
      visit((round.distance + start) * record_room(whole_),
            std::span(owners).subspan(start, std::min(most, owners.size() - start)));
    }
  }

  const Int8Allreduce& whole_;
  const Plan& plan_;
  Segment& segment_;
  std::vector<Owner> owners_;
};

void Int8Allreduce::run_in_rounds(Stages& stages) const {
  Window window(context_, {Relay::record_room(*this) * ranks_.size(), BruckRounds::kDepth});
  std::deque<Relay> relays;
  size_t oldest = 0;
  BruckRounds(ranks_.size(), self_, /*reduces=*/true, /*gathers=*/true)
      .run(
          window, segments_.size(),
          [&](size_t index, Segment& segment) {
            stages.before(index);
            relays.emplace_back(*this, segments_[index], segment);
          },
          [&](size_t index, Segment&, const BruckRounds::Round& round) {
            relays[index - oldest].post(round);
          },
          [&](size_t index, Segment&, const BruckRounds::Round& round) {
            relays[index - oldest].take(round);
          },
          [&](size_t, Segment&) {
            relays.front().decode();
            relays.pop_front();
            stages.after(oldest++);
          });
}

}  // namespace hvd::ops::mpi
