// Listens to NVTX as a profiler does, by the tables of the real header.

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <utility>

#include "tests/cuda/emulator/control.h"
#include "tests/cuda/emulator/device.h"

namespace {

using namespace hvd::emulator;

thread_local std::vector<std::string> ranges;

int push_range(const char* name) {
  ranges.push_back(std::string("push ") + name);
  return 0;
}

int pop_range() {
  ranges.emplace_back("pop");
  return 0;
}

}  // namespace

std::vector<std::string> hvd::emulator::take_ranges() { return std::exchange(ranges, {}); }

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const auto* version = static_cast<const NvtxExportTableVersionInfo*>(get_table(NVTX_ETID_VERSIONINFO));
  require(version->struct_size == sizeof(*version) && version->version == NVTX_VERSION,
          "NVTX has this version");
  version->SetInjectionNvtxVersion(NVTX_VERSION);

  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  require(callbacks->struct_size == sizeof(*callbacks) &&
              callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size) != 0 &&
              size == NVTX_CBID_CORE_SIZE,
          "NVTX offers its core functions");
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push_range);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop_range);
  return 1;
}
