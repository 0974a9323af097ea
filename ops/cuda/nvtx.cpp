#include "ops/cuda/nvtx.h"

#include <dlfcn.h>

#include <array>
#include <cstdint>

#include "ops/base/text.h"

// NVTX 3 has no library to load. A profiler names one of its own in the environment, and each module that
// wants to be heard lets it fill in a table of functions.
namespace hvd::ops::cuda {
namespace {

constexpr unsigned kModules = 7;
constexpr unsigned kCoreModule = 1;
constexpr unsigned kSlotsPerModule = 16;
constexpr unsigned kPushSlot = 9;
constexpr unsigned kPopSlot = 11;

using Slot = void*;

struct Module {
  std::array<Slot, kSlotsPerModule> slots{};
  /// What the profiler gets: the address of each slot. The first and the last are null.
  std::array<Slot*, kSlotsPerModule + 1> table{};
};

Module& module_at(unsigned number) {
  static std::array<Module, kModules> modules;
  return modules[number];
}

int get_module_table(unsigned number, Slot*** table, unsigned* size) {
  if (number == 0 || number >= kModules) return 0;
  Module& module = module_at(number);
  for (unsigned slot = 1; slot < kSlotsPerModule; ++slot) module.table[slot] = &module.slots[slot];
  if (table != nullptr) *table = module.table.data();
  if (size != nullptr) *size = kSlotsPerModule;
  return 1;
}

const void* get_export_table(uint32_t number) {
  static constexpr struct Callbacks {
    size_t size = sizeof(Callbacks);
    decltype(&get_module_table) get = get_module_table;
  } kCallbacks;
  static constexpr struct Version {
    size_t size = sizeof(Version);
    uint32_t version = 3;
    uint32_t reserved = 0;
    void (*set_profiler_version)(uint32_t) = [](uint32_t) {};
  } kVersion;
  if (number == 1) return &kCallbacks;
  return number == 3 ? &kVersion : nullptr;
}

bool attach_profiler() {
  const std::string path = environment("NVTX_INJECTION64_PATH");
  void* library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY);
  void* attach = library != nullptr ? dlsym(library, "InitializeInjectionNvtx2") : nullptr;
  if (attach == nullptr ||
      reinterpret_cast<int (*)(decltype(&get_export_table))>(attach)(get_export_table) == 0) {
    return false;
  }
  const auto& slots = module_at(kCoreModule).slots;
  return slots[kPushSlot] != nullptr && slots[kPopSlot] != nullptr;
}

}  // namespace

bool NvtxRange::is_heard() {
  static const bool kAttached = attach_profiler();
  return kAttached;
}

void NvtxRange::push(const std::string& name) {
  reinterpret_cast<int (*)(const char*)>(module_at(kCoreModule).slots[kPushSlot])(name.c_str());
}

void NvtxRange::pop() { reinterpret_cast<int (*)()>(module_at(kCoreModule).slots[kPopSlot])(); }

}  // namespace hvd::ops::cuda
