#include "core/options.h"

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdlib>

#include "core/launch.h"

namespace hvd::core {
namespace {

// hvdrun has the same two, in bindings/python/hvdcpp/_launcher/starters/start_limits.py.
constexpr Duration kStartTimePerHost = std::chrono::seconds(1);
constexpr Duration kLongestDefaultStart = std::chrono::minutes(10);

// Each overload leaves `field` as it is if the variable is unset or empty. hvdrun must accept the same
// spellings, so change the kinds in bindings/python/hvdcpp/_settings.py together with these.

/// Reads one of the enum's names, from its first value to `last`.
template <class Enum>
requires std::is_enum_v<Enum>
void read_variable(const char* variable, Enum& field, Enum last) {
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

void read_variable(const char* variable, bool& field) {
  const std::string text = upper_case(environment(variable));
  if (text.empty()) return;
  field = text == "1" || text == "ON" || text == "TRUE" || text == "YES";
  if (field || text == "0" || text == "OFF" || text == "FALSE" || text == "NO") return;
  fail(ErrorCode::kInvalidArgument, variable, " is '", environment(variable),
       "'. Set it to 1 (on) or 0 (off), or unset it.");
}

void read_variable(const char* variable, std::string& field) {
  if (std::string text = environment(variable); !text.empty()) field = std::move(text);
}

template <std::integral Count>
void read_variable(const char* variable, Count& field, double highest) {
  field = static_cast<Count>(number_from_environment(variable, static_cast<double>(field), highest));
}

void read_variable(const char* variable, Duration& field, double highest_seconds) {
  using Seconds = std::chrono::duration<double>;
  const double seconds = number_from_environment(variable, Seconds(field).count(), highest_seconds);
  field = std::chrono::round<Duration>(Seconds(seconds));
}

}  // namespace

std::string_view name_of(BackendChoice choice) {
  return std::to_array<std::string_view>({"auto", "shm", "mpi", "ccl"}).at(static_cast<size_t>(choice));
}

std::string_view name_of(MpiCollectives choice) {
  return std::to_array<std::string_view>({"auto", "always", "never"}).at(static_cast<size_t>(choice));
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
  Options options;
  if (upper_case(environment("HOROVOD_CPU_OPERATIONS")) == "CCL") options.backend = BackendChoice::kCcl;
  // Start of what tools/settings.py writes.
  read_variable("HVDCPP_BACKEND", options.backend, BackendChoice::kCcl);
  read_variable("HOROVOD_FUSION_THRESHOLD", options.fusion_threshold, 1e14);
  read_variable("HOROVOD_CACHE_CAPACITY", options.cache_capacity, 1e9);
  read_variable("HVDCPP_REDUCE_THREADS", options.reduce_threads, 1024);
  read_variable("HVDCPP_NCCL_LIBRARY", options.nccl_library);
  read_variable("HOROVOD_START_TIMEOUT", options.start_timeout, 1e9);
  read_variable("HOROVOD_STALL_CHECK_TIME_SECONDS", options.stall_warning, 1e9);
  read_variable("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", options.stall_shutdown, 1e9);
  bool disables_stall_check = false;
  read_variable("HOROVOD_STALL_CHECK_DISABLE", disables_stall_check);
  read_variable("HVDCPP_CHECK_DEADLOCK", options.check_deadlock);
  read_variable("HVDCPP_CHECK_REPLICAS", options.replica_check, ReplicaCheck::kOff);
  read_variable("HOROVOD_TIMELINE", options.timeline);
  read_variable("HVDCPP_REPORT", options.report);
  read_variable("HOROVOD_LOG_LEVEL", options.log_level, LogLevel::kFatal);
  bool hides_log_time = true;
  read_variable("HOROVOD_LOG_HIDE_TIME", hides_log_time);
  read_variable("HOROVOD_TIMELINE_MARK_CYCLES", options.timeline_marks_cycles);
  read_variable("HOROVOD_MPI_THREADS_DISABLE", options.mpi_threads_disable);
  read_variable("HVDCPP_MPI_COLLECTIVES", options.mpi_collectives, MpiCollectives::kNever);
  read_variable("HVDCPP_MPI_MESSAGE_SIZE", options.mpi_message_size, 4e6);
  // End of what tools/settings.py writes.

  if (disables_stall_check) options.stall_warning = options.stall_shutdown = {};
  // In Horovod this value names no file. It only permits start_timeline(), which always works here.
  if (options.timeline == "DYNAMIC") options.timeline.clear();
  options.log = stderr_sink(!hides_log_time);
  return options;
}

Options Options::for_launch(const Launch& launch) {
  Options options = from_environment();
  if (!environment("HOROVOD_START_TIMEOUT").empty()) return options;
  // If the launcher does not say how many ranks share a host, each may have its own.
  const int ranks_a_host = std::max(launch.local_size, 1);
  const int more_hosts = std::max(launch.size - 1, 0) / ranks_a_host;
  options.start_timeout =
      std::min(options.start_timeout + more_hosts * kStartTimePerHost, kLongestDefaultStart);
  return options;
}

}  // namespace hvd::core
