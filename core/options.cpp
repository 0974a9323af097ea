#include "core/options.h"

#include <cstdio>
#include <cstdlib>

namespace hvd::core {
namespace {

BackendChoice backend_from_environment() {
  const std::string name = environment("HVDCPP_BACKEND");
  if (name.empty() || name == "auto") return BackendChoice::kAuto;
  if (name == "shm") return BackendChoice::kSharedMemory;
  if (name == "mpi") return BackendChoice::kMpi;
  fail(ErrorCode::kInvalidArgument, "HVDCPP_BACKEND is '", name,
       "'. Set it to auto, shm or mpi, or unset it.");
}

}  // namespace

void print_warning(const std::string& text) {
  std::fputs(cat("hvdcpp: warning: ", text, "\n").c_str(), stderr);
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
  options.backend = backend_from_environment();
  options.nccl_library = environment("HVDCPP_NCCL_LIBRARY");
  return options;
}

}  // namespace hvd::core
