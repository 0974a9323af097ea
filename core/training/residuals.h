#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "ops/residual.h"

namespace hvd::core {

/// One optimizer's residuals under int8 compression, by the keys of its parameters. They outlast its reducers
/// and their buckets. Thread-safe, and it never waits for other ranks, so a checkpoint may be saved at any
/// time.
class Residuals {
 public:
  using List = std::vector<std::shared_ptr<ops::Residual>>;

  std::shared_ptr<ops::Residual> of(uintptr_t key) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<ops::Residual>& residual = by_key_[key];
    if (!residual) residual = std::make_shared<ops::Residual>();
    return residual;
  }

  /// Returns those of these parameters, and forgets all others.
  List keep_only(std::span<const uintptr_t> keys) {
    List kept;
    for (const uintptr_t key : keys) kept.push_back(of(key));
    const std::scoped_lock lock(mutex_);
    by_key_.clear();
    for (size_t i = 0; i < keys.size(); ++i) by_key_.emplace(keys[i], kept[i]);
    return kept;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uintptr_t, std::shared_ptr<ops::Residual>> by_key_;
};

}  // namespace hvd::core
