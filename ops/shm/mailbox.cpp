#include "ops/shm/mailbox.h"

#include <algorithm>
#include <cstring>

namespace hvd::ops::shm {

Mailbox::Mailbox(LocalPeers& peers)
    : peers_(peers), unsent_(peers.ranks().size()), received_(peers.ranks().size()) {}

void Mailbox::send(size_t recipient, std::string_view text) {
  const Length length = text.size();
  unsent_[recipient].append(reinterpret_cast<const char*>(&length), sizeof(length)).append(text);
  write_to(recipient);
}

void Mailbox::flush() {
  if (!std::exchange(has_unsent_, false)) return;
  for (size_t recipient = 0; recipient < unsent_.size(); ++recipient) write_to(recipient);
}

void Mailbox::write_to(size_t recipient) {
  std::string& bytes = unsent_[recipient];
  Member& member = peers_.member(recipient);
  if (member.presence != Presence::kPresent) bytes.clear();
  if (bytes.empty()) return;
  PipeHeader& pipe = peers_.segment().pipe_header(peers_.self(), recipient);
  char* buffer = peers_.segment().pipe_buffer(peers_.self(), recipient);
  const uint64_t written = pipe.written.load();
  const size_t size = std::min<size_t>(bytes.size(), kPipeSize - (written - pipe.read.load()));
  if (size < bytes.size()) has_unsent_ = true;
  if (size == 0) return;
  const size_t before_wrap =
      bytes.copy(buffer + written % kPipeSize, std::min(size, kPipeSize - written % kPipeSize));
  bytes.copy(buffer, size - before_wrap, before_wrap);
  bytes.erase(0, size);
  pipe.written.store(written + size);
  member.has_mail.store(true);
  member.doorbell.ring();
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
  if (std::atomic<bool>& has_mail = peers_.member(peers_.self()).has_mail; has_mail.load()) {
    has_mail.store(false);
    for (size_t sender = 0; sender < received_.size(); ++sender) read_from(sender);
    is_reading_ = true;
  }
  for (size_t sender = 0; is_reading_ && sender < received_.size(); ++sender) {
    if (auto text = take_whole_message(sender)) return Message{sender, std::move(*text)};
  }
  is_reading_ = false;
  return std::nullopt;
}

}  // namespace hvd::ops::shm
