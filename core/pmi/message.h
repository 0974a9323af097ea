#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace hvd::core::pmi {

/// One line of PMI-1, such as "cmd=get key=card-3". hvdcpp's own commands have the same form.
class Message {
 public:
  /// Words without an equals sign are ignored.
  explicit Message(std::string line);

  const std::string& line() const { return line_; }
  std::string_view command() const { return text("cmd"); }
  /// Empty if the field is missing.
  std::string_view text(std::string_view field) const;
  /// -1 unless the field holds a number from 0 up.
  int number(std::string_view field) const;

 private:
  std::string line_;
  std::map<std::string, std::string, std::less<>> fields_;
};

/// Cuts the bytes of a connection into messages.
class MessageReader {
 public:
  static constexpr size_t kLongestLine = 4096;

  void add(std::string_view bytes) { unread_ += bytes; }
  std::optional<Message> next();
  /// Whether the next line is too long. Nothing more can then be read.
  bool has_overflowed() const;

 private:
  std::string unread_;
};

}  // namespace hvd::core::pmi
