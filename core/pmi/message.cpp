#include "core/pmi/message.h"

#include <charconv>

#include "ops/base/text.h"

namespace hvd::core::pmi {

Message::Message(std::string line) : line_(std::move(line)) {
  for (const std::string& word : split(line_, ' ')) {
    const size_t equals = word.find('=');
    if (equals != std::string::npos) fields_.emplace(word.substr(0, equals), word.substr(equals + 1));
  }
}

std::string_view Message::text(std::string_view field) const {
  const auto found = fields_.find(field);
  return found == fields_.end() ? std::string_view() : found->second;
}

int Message::number(std::string_view field) const {
  const std::string_view digits = text(field);
  int value = -1;
  const auto result = std::from_chars(digits.begin(), digits.end(), value);
  return result.ptr == digits.end() && value >= 0 ? value : -1;
}

std::optional<Message> MessageReader::next() {
  const size_t end = unread_.find('\n');
  if (end > kLongestLine) return std::nullopt;
  Message message(unread_.substr(0, end));
  unread_.erase(0, end + 1);
  return message;
}

bool MessageReader::has_overflowed() const {
  return unread_.size() > kLongestLine && unread_.find('\n') > kLongestLine;
}

}  // namespace hvd::core::pmi
