#pragma once

#include <algorithm>
#include <random>

namespace hvd::test {

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  int below(size_t end) { return static_cast<int>(engine_() % end); }
  uint64_t bits() { return engine_(); }
  void shuffle(auto& items) { std::shuffle(items.begin(), items.end(), engine_); }

 private:
  std::mt19937_64 engine_;
};

}  // namespace hvd::test
