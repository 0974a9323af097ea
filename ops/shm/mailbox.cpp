#include "ops/shm/mailbox.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace hvd::ops::shm {
namespace {

constexpr size_t kWordBits = 64;
constexpr size_t kSenderBits = std::tuple_size_v<decltype(Member::senders)> * kWordBits;

}  // namespace

Mailbox::Mailbox(LocalPeers& peers)
    : peers_(peers),
      senders_(peers.member(peers.self()).senders.data(),
               (std::min(peers.ranks().size(), kSenderBits) + kWordBits - 1) / kWordBits),
      unsent_(peers.ranks().size()),
      received_(peers.ranks().size()) {}

void Mailbox::send(size_t recipient, std::string_view text, bool wakes) {
  const Length length = text.size();
  unsent_[recipient].append(reinterpret_cast<const char*>(&length), sizeof(length)).append(text);
  write_to(recipient);
  if (wakes || !unsent_[recipient].empty()) peers_.member(recipient).doorbell.ring();
}

void Mailbox::flush() {
  if (!std::exchange(has_unsent_, false)) return;
  for (size_t recipient = 0; recipient < unsent_.size(); ++recipient) {
    if (write_to(recipient)) peers_.member(recipient).doorbell.ring();
  }
}

bool Mailbox::write_to(size_t recipient) {
  std::string& bytes = unsent_[recipient];
  Member& member = peers_.member(recipient);
  if (member.presence != Presence::kPresent) bytes.clear();
  if (bytes.empty()) return false;
  PipeHeader& pipe = peers_.segment().pipe_header(peers_.self(), recipient);
  char* buffer = peers_.segment().pipe_buffer(peers_.self(), recipient);
  const uint64_t written = pipe.written.load();
  const size_t size = std::min<size_t>(bytes.size(), kPipeSize - (written - pipe.read.load()));
  if (size < bytes.size()) has_unsent_ = true;
  if (size == 0) return false;
  const size_t before_wrap =
      bytes.copy(buffer + written % kPipeSize, std::min(size, kPipeSize - written % kPipeSize));
  bytes.copy(buffer, size - before_wrap, before_wrap);
  bytes.erase(0, size);
  pipe.written.store(written + size);
  const size_t bit = peers_.self() % kSenderBits;
  member.senders[bit / kWordBits].fetch_or(uint64_t{1} << bit % kWordBits);
  return true;
}

void Mailbox::read_from(size_t sender) {
  PipeHeader& pipe = peers_.segment().pipe_header(sender, peers_.self());
  const char* buffer = peers_.segment().pipe_buffer(sender, peers_.self());
  const uint64_t read = pipe.read.load();
  const size_t size = pipe.written.load() - read;
  if (size == 0) return;
  const size_t before_wrap = std::min(size, kPipeSize - read % kPipeSize);
  received_[sender].append(buffer + read % kPipeSize, before_wrap).append(buffer, size - before_wrap);
  pipe.read.store(read + size);
  unread_.push_back(sender);
}

void Mailbox::read_pipes() {
  for (size_t word = 0; word < senders_.size(); ++word) {
    if (senders_[word].load() == 0) continue;
    for (uint64_t bits = senders_[word].exchange(0); bits != 0; bits &= bits - 1) {
      const size_t bit = word * kWordBits + std::countr_zero(bits);
      for (size_t sender = bit; sender < received_.size(); sender += kSenderBits) read_from(sender);
    }
  }
}

std::optional<std::string> Mailbox::take_whole_message(size_t sender) {
  std::string& bytes = received_[sender];
  Length length = 0;
  if (bytes.size() < sizeof(length)) return std::nullopt;
  std::memcpy(&length, bytes.data(), sizeof(length));
  if (bytes.size() - sizeof(length) < length) return std::nullopt;
  std::string text = bytes.substr(sizeof(length), length);
  bytes.erase(0, sizeof(length) + length);
  return text;
}

std::optional<Mailbox::Message> Mailbox::receive() {
  read_pipes();
  for (; !unread_.empty(); unread_.pop_front()) {
    if (auto text = take_whole_message(unread_.front())) return Message{unread_.front(), std::move(*text)};
  }
  return std::nullopt;
}

}  // namespace hvd::ops::shm
