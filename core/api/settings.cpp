#include "core/api/boundary.h"

namespace hvd::api {
namespace {

static_assert(static_cast<int>(Backend::kCcl) == static_cast<int>(core::BackendChoice::kCcl));
static_assert(static_cast<int>(ReplicaCheck::kOff) == static_cast<int>(core::ReplicaCheck::kOff));
static_assert(static_cast<int>(LogLevel::kFatal) == static_cast<int>(core::LogLevel::kFatal));

double checked_number(const c_abi::Setting& setting, double highest) {
  if (setting.number >= 0 && setting.number <= highest) return setting.number;
  fail(ErrorCode::kInvalidArgument, "Options::", setting.name, " is ", setting.number,
       ". Set it to a value from 0 to ", highest, ", or leave it unset.");
}

void apply(const c_abi::Setting& setting, core::Options& options) {
  const auto count = [&]<class T>(T& field, double highest) {
    field = static_cast<T>(static_cast<int64_t>(checked_number(setting, highest)));
  };
  const auto seconds = [&](core::Duration& field, double highest) {
    field =
        std::chrono::round<core::Duration>(std::chrono::duration<double>(checked_number(setting, highest)));
  };
  const auto text = [&](std::string& field) { field = to_string(setting.text); };

  const std::string_view name = setting.name;
  // Start of what tools/settings.py writes.
  if (name == "backend") return count(options.backend, 3);
  if (name == "fusion_threshold") return count(options.fusion_threshold, 1e14);
  if (name == "cache_capacity") return count(options.cache_capacity, 1e9);
  if (name == "reduce_threads") return count(options.reduce_threads, 1024);
  if (name == "nccl_library") return text(options.nccl_library);
  if (name == "start_timeout") return seconds(options.start_timeout, 1e9);
  if (name == "stall_warning") return seconds(options.stall_warning, 1e9);
  if (name == "stall_shutdown") return seconds(options.stall_shutdown, 1e9);
  if (name == "check_deadlock") return count(options.check_deadlock, 1);
  if (name == "replica_check") return count(options.replica_check, 2);
  if (name == "timeline") return text(options.timeline);
  if (name == "log_level") return count(options.log_level, 5);
  // End of what tools/settings.py writes.
  fail(ErrorCode::kUnsupported, "libhvdcpp ", HVDCPP_VERSION, " does not know Options::", name,
       ". Run this program with the library that it was built with, or a newer one.");
}

}  // namespace

core::Options options_for(const c_abi::Start& start, const core::Launch& launch) {
  auto options = core::Options::for_launch(launch);
  options.may_exit = false;
  for (const c_abi::Setting& setting : start.settings) apply(setting, options);
  if (start.log != nullptr) {
    options.log = [start](core::LogLevel level, const std::string& text) {
      start.log(start.context, static_cast<LogLevel>(level), {text.data(), text.size()});
    };
  }
  if (start.current_stream != nullptr) {
    options.current_stream = [start](int gpu) {
      CudaStream stream = nullptr;
      pass_on(start.current_stream(start.context, gpu, &stream));
      return stream;
    };
  }
  if (start.allocate_on_gpu != nullptr) {
    options.gpu_allocator = [start](size_t size, int gpu,
                                    CudaStream stream) -> std::optional<std::shared_ptr<void>> {
      c_abi::Block block;
      if (!start.allocate_on_gpu(start.context, size, gpu, stream, &block)) return std::nullopt;
      return block.data != nullptr ? std::shared_ptr<void>(block.data, FreeBlock{block}) : nullptr;
    };
  }
  if (start.is_helper_thread != nullptr) {
    options.application.is_helper_thread = [start] { return start.is_helper_thread(start.context); };
  }
  return options;
}

}  // namespace hvd::api
