#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <optional>
#include <string_view>

#include "ops/base/error.h"

namespace hvd::test {

/// For EXPECT_TRUE: there is an error with this code whose text holds `words`.
inline testing::AssertionResult is_error(const std::optional<ops::Error>& error, ops::ErrorCode code,
                                         std::string_view words) {
  if (!error) return testing::AssertionFailure() << "there was no error";
  const bool matches = error->code() == code && std::string_view(error->what()).find(words) != words.npos;
  return testing::AssertionResult(matches)
         << "code " << static_cast<int>(error->code()) << ": " << error->what();
}

inline std::optional<ops::Error> error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const ops::Error& error) {
    return error;
  }
  return std::nullopt;
}

inline testing::AssertionResult fails(ops::ErrorCode code, std::string_view words,
                                      const std::function<void()>& call) {
  return is_error(error_of(call), code, words);
}

}  // namespace hvd::test
