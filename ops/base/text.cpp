#include "ops/base/text.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

namespace hvd {

void append(std::string& text, double number) {
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%.15g", number);
  // Numbers that differ must not print alike.
  if (std::strtod(digits.data(), nullptr) != number) {
    std::snprintf(digits.data(), digits.size(), "%.17g", number);
  }
  text += digits.data();
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> fields;
  while (!text.empty()) {
    fields.emplace_back(text.substr(0, text.find(separator)));
    text.remove_prefix(std::min(text.size(), fields.back().size() + 1));
  }
  return fields;
}

std::string upper_case(std::string_view text) {
  std::string upper(text);
  for (char& letter : upper) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return upper;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace hvd
