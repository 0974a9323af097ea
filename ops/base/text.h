#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

namespace hvd {

inline void append(std::string& text, std::string_view part) { text += part; }
void append(std::string& text, std::integral auto number) { text += std::to_string(number); }
void append(std::string& text, double number);

/// Joins strings and numbers. Streams are avoided: their locale state does not survive being linked
/// statically beside an application's own C++ library.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

/// Formats a range like "[2, 3]".
template <class Range>
std::string bracketed(const Range& items) {
  std::string text;
  for (const auto& item : items) text += cat(text.empty() ? "" : ", ", item);
  return cat("[", text, "]");
}

/// The fields between separators. An empty last field is left out.
std::vector<std::string> split(std::string_view text, char separator);

/// Changes ASCII letters alone, whatever the locale.
std::string upper_case(std::string_view text);

/// The variable's value; empty if it is not set.
std::string environment(const char* name);

}  // namespace hvd
