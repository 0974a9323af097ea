#include "ops/base/close_on_fork.h"

#include <pthread.h>

#include <mutex>
#include <set>

namespace hvd::ops {
namespace {

struct ForkRegistry {
  std::mutex mutex;
  std::set<File*> files;
};

ForkRegistry& fork_registry() {
  // Never destroyed, since a runtime may end in an exit handler.
  static auto* const kRegistry = new ForkRegistry;
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork([] { kRegistry->mutex.lock(); }, [] { kRegistry->mutex.unlock(); },
                     [] {
                       for (File* file : kRegistry->files) *file = File();
                       kRegistry->mutex.unlock();
                     });
  return *kRegistry;
}

}  // namespace

CloseOnFork::CloseOnFork(const std::function<int()>& open) {
  const std::scoped_lock lock(fork_registry().mutex);
  fork_registry().files.insert(&file_);
  file_ = File(open());
}

CloseOnFork::~CloseOnFork() {
  const std::scoped_lock lock(fork_registry().mutex);
  fork_registry().files.erase(&file_);
  file_ = File();
}

}  // namespace hvd::ops
