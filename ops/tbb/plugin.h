#pragma once

#include <cstddef>

/// The C interface of libhvdcpp_tbb.so, the only code that links to oneTBB.
extern "C" {

struct HvdTbbPlugin {
  void* (*create_arena)(int threads);
  void (*destroy_arena)(void* arena);
  /// Calls `task(context, i)` for each i below `count` and returns when all have ended.
  void (*run)(void* arena, size_t count, void (*task)(const void*, size_t), const void* context);
};

[[gnu::visibility("default")]] const HvdTbbPlugin* hvdcpp_tbb_plugin();
}
