#include "core/monitor/log.h"

#include <array>
#include <cstdio>
#include <ctime>

#include "ops/base/text.h"

namespace hvd::core {
namespace {

std::string local_time() {
  const time_t now = time(nullptr);
  tm parts{};
  std::array<char, 32> text{};
  return {text.data(), strftime(text.data(), text.size(), "[%F %T] ", localtime_r(&now, &parts))};
}

}  // namespace

std::string_view name_of(LogLevel level) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"trace", "debug", "info", "warning", "error", "fatal"});
  return kNames.at(static_cast<size_t>(level));
}

LogSink stderr_sink(bool shows_time) {
  return [shows_time](LogLevel level, const std::string& text) {
    const std::string line =
        cat(shows_time ? local_time() : "", "hvdcpp: ", name_of(level), ": ", text, "\n");
    std::fwrite(line.data(), 1, line.size(), stderr);
  };
}

}  // namespace hvd::core
