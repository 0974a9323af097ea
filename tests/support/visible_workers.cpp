// oneTBB is not instrumented, so ThreadSanitizer would call every hand-over to a worker a race. In that build
// alone, the linker's --wrap puts plain threads behind the plug-in's interface.

#include <string_view>
#include <thread>
#include <vector>

#include "ops/tbb/plugin.h"

namespace {

void run_on_threads(void* /*arena*/, size_t count, void (*task)(const void*, size_t), const void* context) {
  std::vector<std::jthread> threads;
  for (size_t index = 1; index < count; ++index) threads.emplace_back(task, context, index);
  task(context, 0);
}

const HvdTbbPlugin* plain_threads() {
  static int arena = 0;
  static constexpr HvdTbbPlugin kPlugin{[](int) -> void* { return &arena; }, [](void*) {}, run_on_threads};
  return &kPlugin;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" void* __real_dlsym(void* library, const char* name);

extern "C" void* __wrap_dlsym(void* library, const char* name) {
  if (std::string_view(name) == "hvdcpp_tbb_plugin") return reinterpret_cast<void*>(&plain_threads);
  return __real_dlsym(library, name);
}
// NOLINTEND(readability-identifier-naming)
