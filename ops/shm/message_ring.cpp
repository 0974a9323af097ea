#include "ops/shm/message_ring.h"

#include <algorithm>

namespace hvd::ops::shm {
namespace {

constexpr size_t kCellText = sizeof(RingCell::text);

}  // namespace

MessageRing::MessageRing(LocalPeers& host)
    : host_(host), ring_(host.segment().shared_state().ring), fragments_(host.ranks().size()) {}

void MessageRing::append(std::string_view text) {
  if (unsent_.empty()) text = write(text);
  if (!text.empty()) unsent_.emplace_back(text);
}

void MessageRing::flush() {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    std::string& text = unsent_.front();
    text.erase(0, text.size() - write(text).size());
    if (!text.empty()) return;
  }
}

std::string_view MessageRing::write(std::string_view text) {
  const uint64_t wanted = (text.size() + kCellText - 1) / kCellText;
  uint64_t start = ring_.tail.load();
  uint64_t end = 0;
  do {
    if (start + wanted + kRingCells / 2 > limit_) refresh_limit(start + wanted);
    end = std::min(start + wanted, limit_);
    if (end <= start) return text;
  } while (!ring_.tail.compare_exchange_weak(start, end));

  for (uint64_t position = start; position < end; ++position) {
    RingCell& target = cell(position);
    target.sender = static_cast<uint16_t>(host_.self());
    target.size = static_cast<uint8_t>(text.copy(target.text.data(), kCellText));
    text.remove_prefix(target.size);
    target.last = text.empty();
    target.written.store(position + 1);
  }
  return text;
}

/// Finds out how far this rank may write. An idle rank does not read the ring, so it is woken well before it
/// would hold up a writer.
void MessageRing::refresh_limit(uint64_t tail) {
  uint64_t slowest = cursor_;
  for (Member& member : host_.segment().members()) {
    if (member.presence == Presence::kLeft) continue;
    const uint64_t cursor = member.ring_cursor.load();
    if (cursor + kRingCells / 2 < tail) member.doorbell.ring();
    slowest = std::min(slowest, cursor);
  }
  limit_ = slowest + kRingCells;
}

std::optional<MessageRing::Message> MessageRing::read() {
  while (has_news()) {
    const RingCell& source = cell(cursor_);
    const size_t sender = source.sender;
    const bool last = source.last;
    fragments_[sender].append(source.text.data(), source.size);
    // This frees the cell, so it must follow the reads. A peer that sees it late only waits or rings in vain.
    host_.member(host_.self()).ring_cursor.store(++cursor_, std::memory_order_release);
    if (last) {
      message_.swap(fragments_[sender]);
      fragments_[sender].clear();
      return Message{sender, message_};
    }
  }
  return std::nullopt;
}

void MessageRing::alert(size_t member) const {
  Member& peer = host_.member(member);
  if (!peer.doorbell.has_awake_driver() && peer.ring_cursor.load() < cursor_) peer.doorbell.ring();
}

}  // namespace hvd::ops::shm
