// The entry points for libFuzzer. See README.md.

#include "tests/fuzz/pmi_target.h"

// NOLINTBEGIN(readability-identifier-naming): libFuzzer looks for these names.
extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t capacity);

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  hvd::test::pmi_fuzz::run({data, size});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t capacity, unsigned seed) {
  if (seed % 16 != 0) return LLVMFuzzerMutate(data, size, capacity);
  return hvd::test::pmi_fuzz::commands(static_cast<int>(seed / 16)).copy(data, capacity);
}
// NOLINTEND(readability-identifier-naming)
