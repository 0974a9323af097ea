#include "ops/residual.h"

#include <algorithm>

namespace hvd::ops {

/// The memory stays if it is large enough, since an all-reduce may be using it.
float* Residual::resize(size_t count) {
  if (memory_.size() < count * sizeof(float)) memory_ = Buffer(count * sizeof(float));
  count_ = count;
  return reinterpret_cast<float*>(memory_.data());
}

float* Residual::values(size_t count) {
  const std::scoped_lock lock(mutex_);
  const bool is_fresh = count != count_;
  float* held = resize(count);
  if (is_fresh) std::fill_n(held, count, 0.0F);
  return held;
}

bool Residual::copy_to(std::span<float> out) const {
  const std::scoped_lock lock(mutex_);
  if (count_ == 0 || count_ != out.size()) return false;
  std::copy_n(reinterpret_cast<const float*>(memory_.data()), count_, out.begin());
  return true;
}

void Residual::assign(std::span<const float> given) {
  const std::scoped_lock lock(mutex_);
  std::ranges::copy(given, resize(given.size()));
}

void Residual::clear() {
  const std::scoped_lock lock(mutex_);
  count_ = 0;
}

}  // namespace hvd::ops
