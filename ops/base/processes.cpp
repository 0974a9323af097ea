#include "ops/base/processes.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "ops/base/file.h"

namespace hvd::ops {
namespace {

std::string own_namespace(std::string_view kind) {
  std::error_code unreadable;
  return std::filesystem::read_symlink(cat("/proc/self/ns/", kind), unreadable);
}

}  // namespace

uint64_t host_identity() {
  return std::hash<std::string>()(cat(read_file("/proc/sys/kernel/random/boot_id"),
                                      read_file("/proc/sys/kernel/hostname"), own_namespace("net"), " ",
                                      geteuid()));
}

uint64_t container_identity() {
  struct stat folder {};
  stat("/dev/shm", &folder);
  return std::hash<std::string>()(
      cat(host_identity(), own_namespace("ipc"), own_namespace("pid"), folder.st_dev, " ", folder.st_ino));
}

int parent_of(int pid) {
  // "<pid> (<name>) <state> <parent> ...", where the name may hold anything.
  const std::string status = read_file(cat("/proc/", pid, "/stat"));
  const auto fields = split(std::string_view(status).substr(std::min(status.size(), status.rfind(')'))), ' ');
  return fields.size() > 2 ? static_cast<int>(std::strtol(fields[2].c_str(), nullptr, 10)) : 0;
}

bool was_started_with(int pid, std::string_view assignment) {
  const auto assignments = split(read_file(cat("/proc/", pid, "/environ")), '\0');
  return std::ranges::find(assignments, assignment) != assignments.end();
}

bool has_loaded(int pid, std::string_view fragment) {
  // A debugger maps the library too, but not as code.
  return std::ranges::any_of(split(read_file(cat("/proc/", pid, "/maps")), '\n'), [&](const auto& mapping) {
    return mapping.find(" r-xp ") != std::string::npos && mapping.find(fragment) != std::string::npos;
  });
}

std::optional<int> find_in_other_network(std::string_view prefix) {
  // Each namespace has a table of its sockets, with an inode of its own.
  struct stat status {};
  if (stat("/proc/self/net/unix", &status) != 0) return std::nullopt;
  std::set<ino_t> seen = {status.st_ino};
  std::error_code unreadable;
  for (std::filesystem::directory_iterator entry("/proc", unreadable), end; entry != end;
       entry.increment(unreadable)) {
    const auto pid = static_cast<int>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
    if (pid == 0 || stat(entry->path().c_str(), &status) != 0 || status.st_uid != geteuid()) continue;
    const std::filesystem::path table = entry->path() / "net/unix";
    if (stat(table.c_str(), &status) != 0 || !seen.insert(status.st_ino).second) continue;
    if (read_file(table).find(cat(" @", prefix)) != std::string::npos) return pid;
  }
  return std::nullopt;
}

}  // namespace hvd::ops
