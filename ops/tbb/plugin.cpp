#include "ops/tbb/plugin.h"

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

namespace {

// An arena of our own: tbb::global_control would limit the whole process, MKL included.
void* create_arena(int threads) { return new tbb::task_arena(threads); }

void destroy_arena(void* arena) { delete static_cast<tbb::task_arena*>(arena); }

void run(void* arena, size_t count, void (*task)(const void*, size_t), const void* context) {
  // The static partitioner gives a share to the same core each time, whose cache still holds it.
  static_cast<tbb::task_arena*>(arena)->execute([&] {
    tbb::parallel_for(
        size_t{0}, count, [&](size_t index) { task(context, index); }, tbb::static_partitioner());
  });
}

}  // namespace

const HvdTbbPlugin* hvdcpp_tbb_plugin() {
  static constexpr HvdTbbPlugin kPlugin{create_arena, destroy_arena, run};
  return &kPlugin;
}
