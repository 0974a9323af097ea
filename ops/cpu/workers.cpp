#include "ops/cpu/workers.h"

#include <dlfcn.h>

#include <filesystem>

namespace hvd::ops::cpu {
namespace {

struct LoadedPlugin {
  const HvdTbbPlugin* plugin = nullptr;
  std::string failure;
};

/// The plug-in lies beside the binary that holds this code. It stays loaded, as its threads outlive arenas.
LoadedPlugin load_plugin() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_plugin), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("libhvdcpp_tbb.so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "hvdcpp_tbb_plugin") : nullptr;
  if (entry == nullptr) return {.failure = dlerror()};
  return {.plugin = reinterpret_cast<decltype(&hvdcpp_tbb_plugin)>(entry)()};
}

const LoadedPlugin& loaded_plugin() {
  static const LoadedPlugin kLoaded = load_plugin();
  return kLoaded;
}

}  // namespace

Workers::Workers(int threads) : threads_(static_cast<size_t>(threads)) {}

Workers::~Workers() {
  if (arena_ != nullptr) plugin_->destroy_arena(arena_);
}

const std::string& Workers::unavailable() { return loaded_plugin().failure; }

bool Workers::start() {
  plugin_ = loaded_plugin().plugin;
  if (plugin_ != nullptr && arena_ == nullptr) arena_ = plugin_->create_arena(static_cast<int>(threads_));
  return arena_ != nullptr;
}

}  // namespace hvd::ops::cpu
