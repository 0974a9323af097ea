#include "core/launch.h"

#include "core/options.h"
#include "ops/file.h"
#include "ops/unix_socket.h"

namespace hvd::core {
namespace {

bool is_set(const char* name) { return !environment(name).empty(); }

int count_in(const char* name) {
  if (!is_set(name)) fail(ErrorCode::kInvalidArgument, "the launcher did not set ", name, ". Use hvdrun.");
  return static_cast<int>(number_from_environment(name, 0, 1e9));
}

Launch read_launch(Launcher launcher, const char* rank, const char* size, const char* local_size,
                   const std::string& job) {
  Launch launch{launcher, count_in(rank), count_in(size), count_in(local_size),
                cat(std::hash<std::string>()(job))};
  if (launch.rank < launch.size) return launch;
  fail(ErrorCode::kInvalidArgument, rank, " is ", launch.rank, ", but ", size, " is only ", launch.size,
       ". Leave both to the launcher.");
}

}  // namespace

Launch Launch::from_environment() {
  if (is_set("HVDCPP_JOB_ID")) {
    return read_launch(Launcher::kHvdrun, "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE",
                       environment("HVDCPP_JOB_ID"));
  }
  if (is_set("TORCHELASTIC_RUN_ID")) {
    // The run id is often just "none", but no two jobs can share the port.
    return read_launch(Launcher::kTorchrun, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
                       cat(environment("TORCHELASTIC_RUN_ID"), " ", environment("MASTER_ADDR"), " ",
                           environment("MASTER_PORT"), " ", environment("TORCHELASTIC_RESTART_COUNT")));
  }
  return {};
}

void report_lost_peer(int rank, int peer) {
  const std::string name = environment("HVDCPP_REPORT_SOCKET");
  if (name.empty()) return;
  const ops::File socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const ops::AbstractAddress address(name);
  const std::string text = cat("lost ", rank, " ", peer);
  sendto(socket.get(), text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL, address.get(), address.size());
}

}  // namespace hvd::core
