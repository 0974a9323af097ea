#include "ops/cpu/cores.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "ops/base/file.h"

namespace hvd::ops::cpu {
namespace {

namespace fs = std::filesystem;

/// `text` is "<quota> <period>"; no limit is spelled "max" or "-1".
std::optional<int> parse_quota(const std::string& text) {
  char* rest = nullptr;
  const double allowed = std::strtod(text.c_str(), &rest);
  const double period = std::strtod(rest, nullptr);
  if (allowed <= 0 || period <= 0) return std::nullopt;
  return std::max(1, static_cast<int>(allowed / period));
}

std::optional<int> quota_in(const fs::path& folder) {
  if (const auto v2 = parse_quota(read_file(folder / "cpu.max"))) return v2;
  return parse_quota(read_file(folder / "cpu.cfs_quota_us") + " " + read_file(folder / "cpu.cfs_period_us"));
}

}  // namespace

cpu_set_t affinity() {
  cpu_set_t cores;
  // This fails only on a machine with more cores than the set has bits.
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) {
    for (int core = 0; core < CPU_SETSIZE; ++core) CPU_SET(core, &cores);
  }
  return cores;
}

std::optional<int> quota(const fs::path& root) {
  std::optional<int> least;
  for (const std::string& line : split(read_file(root / "proc/self/cgroup"), '\n')) {
    const auto fields = split(line, ':');  // id:controllers:path
    if (fields.size() < 3) continue;
    const auto controllers = split(fields[1], ',');
    if (!controllers.empty() && std::ranges::count(controllers, "cpu") == 0) continue;
    const fs::path mount = root / "sys/fs/cgroup" / fields[1];
    for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      if (const auto here = quota_in(mount / group)) least = std::min(*here, least.value_or(*here));
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace hvd::ops::cpu
