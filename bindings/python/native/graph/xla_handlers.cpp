#include "bindings/python/native/graph/xla_handlers.h"

#include <dlfcn.h>

#include <array>
#include <set>

#include "bindings/python/native/graph/float_mode.h"
#include "bindings/python/native/graph/xla_call.h"

namespace hvd::python::xla {
namespace {

using graph::FloatMode;

Code code_of(core::ErrorCode code) {
  if (code == core::ErrorCode::kInvalidArgument) return Code::kInvalidArgument;
  const bool can_go_on = code == core::ErrorCode::kMismatch || code == core::ErrorCode::kUnsupported;
  return can_go_on ? Code::kFailedPrecondition : Code::kUnknown;
}

Error* to_xla(const Api& api, const core::Error& error) {
  // By its first word, the error is told from XLA's own.
  const std::string text =
      cat(std::string_view(error.what()).starts_with("hvdcpp") ? "" : "hvdcpp: ", error.what());
  ErrorCreateArgs arguments{.message = text.c_str(), .errc = code_of(error.code())};
  return api.error_create(&arguments);
}

/// Makes the call asynchronous, and returns what completes it. XLA may go on computing inside that.
graph::Done add_future(CallFrame& frame, const std::fenv_t& xla_mode) {
  FutureArgs created{};
  check(*frame.api, frame.api->future_create(&created));
  frame.future = created.future;
  return [api = frame.api, future = created.future, xla_mode](core::Operation*, const core::Error* error) {
    const FloatMode mode(&xla_mode);
    FutureArgs arguments{.future = future, .error = error == nullptr ? nullptr : to_xla(*api, *error)};
    error == nullptr ? api->future_set_available(&arguments) : api->future_set_error(&arguments);
  };
}

using Collectives = std::shared_ptr<std::vector<core::Collective>>;

/// Runs those from `next` on, one after the other, until one fails.
void start_in_turn(const Collectives& collectives, size_t next, const graph::Done& done) {
  core::Collective& collective = (*collectives)[next];
  if (next + 1 == collectives->size()) return graph::start(std::move(collective), done);
  graph::start(std::move(collective), [=](core::Operation* operation, const core::Error* error) {
    error == nullptr ? start_in_turn(collectives, next + 1, done) : done(operation, error);
  });
}

/// Answers the question that XLA asks when a handler is registered.
void describe_handler(const CallFrame& frame, Metadata& metadata) {
  // XLA drops old versions after a year, but what is used here is the same in all. The oldest pass no table.
  const int minor_version = frame.api == nullptr ? 1 : frame.api->api_version.minor_version;
  metadata.api_version = {.header = {sizeof(Version)}, .major_version = 0, .minor_version = minor_version};
  metadata.traits = 0;  // Above all, the call cannot be captured in a CUDA graph.
}

enum class Target : uint8_t { kCollective, kCheckReplicas };

void execute(CallFrame& frame, Target target, ops::Device device) {
  const FloatMode mode(FE_DFL_ENV);
  const Call call(frame, device);
  // XLA waits for no future on a GPU. There a call blocks only until its work is queued.
  const bool blocks = device == ops::Device::kCuda || call.is_blocking();
  if (target == Target::kCheckReplicas) {
    const graph::Weights weights = call.weights();
    return blocks ? graph::run_comparison(weights)
                  : graph::start_comparison(weights, add_future(frame, mode.before()));
  }
  const auto collectives = std::make_shared<std::vector<core::Collective>>(call.collectives());
  if (!blocks) return start_in_turn(collectives, 0, add_future(frame, mode.before()));
  for (core::Collective& collective : *collectives) graph::run(std::move(collective));
}

template <Target kTarget, ops::Device kDevice>
Error* handle(CallFrame* frame) {
  Extension* extension = frame->header.extension_start;
  if (extension != nullptr && extension->type == kMetadataExtension) {
    describe_handler(*frame, *reinterpret_cast<MetadataExtension*>(extension)->metadata);
    return nullptr;
  }
  if (frame->stage != kExecuteStage) return nullptr;
  const std::optional<core::Error> error = graph::error_of([&] { execute(*frame, kTarget, kDevice); });
  return error ? to_xla(*frame->api, *error) : nullptr;
}

struct Registration {
  std::string_view target;
  std::string_view platform;
  Handler* handler;
};

constexpr auto kRegistrations = std::to_array<Registration>({
    {"hvdcpp_collective", "Host", handle<Target::kCollective, ops::Device::kCpu>},
    {"hvdcpp_collective", "CUDA", handle<Target::kCollective, ops::Device::kCuda>},
    {"hvdcpp_check_replicas", "Host", handle<Target::kCheckReplicas, ops::Device::kCpu>},
    {"hvdcpp_check_replicas", "CUDA", handle<Target::kCheckReplicas, ops::Device::kCuda>},
});

pybind11::list list_handlers() {
  pybind11::list rows;
  for (const auto& [target, platform, handler] : kRegistrations) {
    rows.append(pybind11::make_tuple(target, platform, pybind11::capsule(reinterpret_cast<void*>(handler))));
  }
  return rows;
}

const Api* find_api(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  void* get_api = dlsym(library, "XLA_FFI_GetApi");
  if (get_api == nullptr) get_api = dlsym(library, "_ZN3xla3ffi12GetXlaFfiApiEv");
  dlclose(library);
  return get_api == nullptr ? nullptr : reinterpret_cast<const Api* (*)()>(get_api)();
}

/// The GIL guards the set.
bool register_handlers(const std::string& path) {
  static std::set<const Api*> served;
  const Api* api = find_api(path);
  if (api == nullptr || served.contains(api)) return api != nullptr;
  for (const auto& [target, platform, handler] : kRegistrations) {
    RegisterArgs arguments{.name = {target.data(), target.size()},
                           .platform = {platform.data(), platform.size()},
                           .execute = handler};
    check(*api, api->handler_register(&arguments));
  }
  served.insert(api);
  return true;
}

}  // namespace

void bind_handlers(pybind11::module_& module) {
  module.def("xla_handlers", &list_handlers);
  module.def("register_xla_handlers", &register_handlers);
}

}  // namespace hvd::python::xla
