#include "core/pmi/mpi_settings.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

namespace hvd::core::pmi {
namespace {

void assign_variable(const char* name, const std::string& value) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): MPI can be told in no other way.
  value.empty() ? unsetenv(name) : setenv(name, value.c_str(), 1);
}

bool has_rdma_device() {
  std::error_code missing;
  return !std::filesystem::is_empty("/sys/class/infiniband", missing) && !missing;
}

}  // namespace

MpiSettings::MpiSettings(const Client& client) {
  set("PMI_FD", cat(client.mpi_descriptor()));
  set("PMI_RANK", cat(client.member().rank));
  set("PMI_SIZE", cat(client.member().size));
  // An outer launcher, such as srun, may have left variables that lead to its own server.
  set("MPIR_CVAR_PMI_VERSION", "1");
  for (const char* name : {"PMI_PORT", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"}) set(name, "");

  // Left to itself, MPI may pick an interface that leads to no other host, such as Docker's bridge.
  const std::map<std::string, std::string> interfaces = interfaces_by_address();
  if (const auto own = interfaces.find(client.own_address()); own != interfaces.end()) {
    suggest("FI_TCP_IFACE", own->second);
    if (!has_rdma_device()) suggest("UCX_NET_DEVICES", own->second);
  }
  if (dlsym(RTLD_DEFAULT, "fi_getinfo") == nullptr) return;
  // MPICH would rank these obsolete providers above libfabric's one for TCP, and they ignore the interface.
  suggest("FI_PROVIDER", "^sockets,udp");
  // UCX cannot connect containers that have nothing but loopback.
  if (interfaces.empty() && client.host_count() > 1) suggest("MPIR_CVAR_CH4_NETMOD", "ofi");
}

MpiSettings::~MpiSettings() {
  for (const auto& [name, value] : earlier_) assign_variable(name.c_str(), value);
}

void MpiSettings::set(const char* name, const std::string& value) {
  earlier_[name] = environment(name);
  assign_variable(name, value);
}

void MpiSettings::suggest(const char* name, const std::string& value) {
  if (environment(name).empty()) set(name, value);
}

}  // namespace hvd::core::pmi
