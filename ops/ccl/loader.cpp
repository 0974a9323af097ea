#include "ops/ccl/loader.h"

#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "ops/mpi/abi.h"
#include "ops/mpi/loader.h"

namespace hvd::ops::ccl {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSoname = "libccl.so.2";

void set_default(const char* variable, const std::string& value) {
  if (environment(variable).empty()) setenv(variable, value.c_str(), /*replace=*/1);
}

/// Intel's wheels put a library's dependencies beside it, but not on its search path. So each one that the
/// loader misses is loaded from there first. `tried` keeps it from going round in circles.
void* open_with_neighbours(const fs::path& path, std::vector<fs::path> tried = {}) {
  tried.push_back(path.filename());
  while (true) {
    if (void* handle = dlopen(path.c_str(), RTLD_NOW)) return handle;
    const std::string reason = dlerror();
    const std::string missing = reason.substr(0, reason.find(": cannot open shared object file"));
    const fs::path neighbour = path.parent_path() / missing;
    std::error_code unreadable;
    if (std::ranges::count(tried, neighbour.filename()) > 0 || !fs::exists(neighbour, unreadable))
      fail(ErrorCode::kUnsupported, reason);
    tried.push_back(neighbour.filename());
    open_with_neighbours(neighbour, tried);
  }
}

std::string find_library() {
  if (std::string chosen = environment("HVDCPP_CCL_LIBRARY"); !chosen.empty()) return chosen;
  if (dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD) != nullptr) return kSoname;
  if (const std::string root = environment("CCL_ROOT"); !root.empty()) {
    const fs::path path = fs::path(root) / "lib" / kSoname;
    if (std::error_code unreadable; fs::exists(path, unreadable)) return path;
  }
  return mpi::places_of({kSoname}).front();
}

fs::path file_of(void* library) {
  link_map* object = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&object));
  return fs::absolute(object->l_name).lexically_normal();
}

const Api* open_api() {
  const fs::path path = file_of(open_with_neighbours(find_library()));
  auto api = std::make_unique<Api>(path);
  // oneCCL would load this plug-in later, by its bare name, and would not say why that failed.
  open_with_neighbours(path.parent_path() / "libccl_legacy_cpu.so");
  set_default("CCL_PLUGIN", "ONECCL_LEGACY_CPU");
  return api.release();
}

/// The libfabric that MPI has loaded comes first. A second one, or another's providers, would crash at exit.
void choose_libfabric(const Api& api) {
  constexpr const char* kLibfabric = "libfabric.so.1";
  void* loaded = dlopen(kLibfabric, RTLD_NOW | RTLD_NOLOAD);
  const fs::path path = loaded != nullptr ? file_of(loaded) : fs::path(api.path).replace_filename(kLibfabric);
  if (std::error_code unreadable; !fs::exists(path, unreadable)) return;
  set_default("CCL_OFI_LIBRARY_PATH", path);
  if (loaded == nullptr) mpi::add_fabric_providers(path);
}

/// oneCCL's MPI transport is made for Intel MPI, and calls it while the runtime does so too.
bool can_share_mpi() {
  mpi::Library* library = mpi::running();
  return library != nullptr && library->thread_level() == mpi::kThreadMultiple && mpi::is_intel(*library) &&
         !mpi::loaded_library().ends_with("libmpi_abi.so.1");
}

}  // namespace

const Api& load() try {
  static const Api* const kApi = open_api();  // Never destroyed: a call that was given up may still run.
  return *kApi;
} catch (const Error& error) {
  fail(ErrorCode::kUnsupported, "cannot load oneCCL (", error.what(),
       "). Install version 2022 or later (pip install oneccl), or name its libccl.so.2 in "
       "HVDCPP_CCL_LIBRARY. To do without it, unset HVDCPP_BACKEND and HOROVOD_CPU_OPERATIONS.");
}

std::string description(const Api& api) {
  int version = 0;
  api.get_version.call(&version);
  return cat("version ", version / 10000, ".", version / 100 % 100, " (", api.path, ")");
}

void configure(const Api& api, const Place& place) {
  const bool shares_mpi = can_share_mpi();
  if (!shares_mpi && environment("CCL_ATL_TRANSPORT") == "mpi") {
    fail(
        ErrorCode::kInvalidArgument,
        "CCL_ATL_TRANSPORT is mpi, which needs Intel MPI with MPI_THREAD_MULTIPLE. Unset it, and oneCCL will "
        "use libfabric.");
  }
  set_default("CCL_ATL_TRANSPORT", shares_mpi ? "mpi" : "ofi");
  // oneCCL loads an MPI whatever its transport, and two MPIs cannot share a process.
  set_default("CCL_MPI_LIBRARY_PATH", shares_mpi ? mpi::loaded_library() : "none");
  choose_libfabric(api);
  if (!place.spans_hosts) set_default("CCL_KVS_IFACE", "lo");
  set_default("CCL_PROCESS_LAUNCHER", "none");
  set_default("CCL_LOCAL_RANK", cat(place.local_rank));
  set_default("CCL_LOCAL_SIZE", cat(place.local_size));
  // The calling thread does the work. With a worker as well, two threads of each rank would spin.
  set_default("CCL_WORKER_OFFLOAD", "0");
  set_default("CCL_YIELD", "sched_yield");
  // It would warn of each variable above.
  set_default("CCL_LOG_LEVEL", "error");
}

}  // namespace hvd::ops::ccl
