#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace hvd::core {

enum class LogLevel : uint8_t { kTrace, kDebug, kInfo, kWarning, kError, kFatal };

/// May be called on any thread, and must not call the runtime.
using LogSink = std::function<void(LogLevel, const std::string&)>;

std::string_view name_of(LogLevel level);

/// Writes "hvdcpp: warning: text" to the standard error.
LogSink stderr_sink(bool shows_time = false);

}  // namespace hvd::core
