#include "core/options.h"

#include <array>
#include <cstdlib>

namespace hvd::core {
namespace {

/// Reads one of the enum's names, from its first value to `last`.
template <class Enum>
void read_choice(const char* variable, Enum& field, Enum last) {
  const std::string text = environment(variable);
  if (text.empty()) return;
  std::string choices;
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    field = static_cast<Enum>(value);
    if (upper_case(name_of(field)) == upper_case(text)) return;
    choices += cat(value == 0 ? "" : field == last ? " or " : ", ", name_of(field));
  }
  fail(ErrorCode::kInvalidArgument, variable, " is '", text, "'. Set it to ", choices, ", or unset it.");
}

bool switch_from_environment(const char* variable, bool fallback) {
  const std::string text = upper_case(environment(variable));
  if (text.empty()) return fallback;
  if (text == "1" || text == "ON" || text == "TRUE" || text == "YES") return true;
  if (text == "0" || text == "OFF" || text == "FALSE" || text == "NO") return false;
  fail(ErrorCode::kInvalidArgument, variable, " is '", environment(variable),
       "'. Set it to 1 (on) or 0 (off), or unset it.");
}

}  // namespace

std::string_view name_of(BackendChoice choice) {
  return std::to_array<std::string_view>({"auto", "shm", "mpi"}).at(static_cast<size_t>(choice));
}

std::string_view name_of(ReplicaCheck check) {
  return std::to_array<std::string_view>({"error", "warn", "off"}).at(static_cast<size_t>(check));
}

double number_from_environment(const char* name, double fallback, double highest) {
  const std::string text = environment(name);
  if (text.empty()) return fallback;
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (*end == '\0' && value >= 0 && value <= highest) return value;
  fail(ErrorCode::kInvalidArgument, name, " is '", text, "'. Set it to a number from 0 to ", highest,
       ", or unset it.");
}

Options Options::from_environment() {
  const auto read_count = []<class T>(const char* name, T& field, double highest) {
    field = static_cast<T>(number_from_environment(name, static_cast<double>(field), highest));
  };
  const auto read_seconds = [](const char* name, Duration& field) {
    using Seconds = std::chrono::duration<double>;
    field = std::chrono::round<Duration>(Seconds(number_from_environment(name, Seconds(field).count(), 1e9)));
  };
  Options options;
  read_count("HOROVOD_FUSION_THRESHOLD", options.fusion_threshold, 1e14);
  read_count("HOROVOD_CACHE_CAPACITY", options.cache_capacity, 1e9);
  read_seconds("HOROVOD_START_TIMEOUT", options.start_timeout);
  read_count("HVDCPP_REDUCE_THREADS", options.reduce_threads, 1024);
  read_choice("HVDCPP_BACKEND", options.backend, BackendChoice::kMpi);
  options.nccl_library = environment("HVDCPP_NCCL_LIBRARY");

  read_seconds("HOROVOD_STALL_CHECK_TIME_SECONDS", options.stall_warning);
  read_seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", options.stall_shutdown);
  if (switch_from_environment("HOROVOD_STALL_CHECK_DISABLE", false))
    options.stall_warning = options.stall_shutdown = {};
  options.check_deadlock = switch_from_environment("HVDCPP_CHECK_DEADLOCK", true);
  read_choice("HVDCPP_CHECK_REPLICAS", options.replica_check, ReplicaCheck::kOff);

  // In Horovod, DYNAMIC only permits start_timeline().
  if (environment("HOROVOD_TIMELINE") != "DYNAMIC") options.timeline = environment("HOROVOD_TIMELINE");
  options.timeline_marks_cycles = switch_from_environment("HOROVOD_TIMELINE_MARK_CYCLES", false);
  options.report = switch_from_environment("HVDCPP_REPORT", false);
  read_choice("HOROVOD_LOG_LEVEL", options.log_level, LogLevel::kFatal);
  options.log = stderr_sink(!switch_from_environment("HOROVOD_LOG_HIDE_TIME", true));
  return options;
}

}  // namespace hvd::core
