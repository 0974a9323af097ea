#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "ops/mpi/library.h"

namespace hvd::ops::mpi {

/// The process of an MPI launcher that started this one, directly or through others.
struct Daemon {
  int pid = 0;
  std::filesystem::path program;
};

std::optional<Daemon> find_daemon();

/// Which MPI the launcher can talk to.
struct Expectation {
  std::optional<Flavor> flavor;
  /// Whether the flavor is only the likelier one, as under srun.
  bool is_guess = true;
  /// Whether hvdcpp's own PMI server stands in for the launcher.
  bool is_own_server = false;
};

/// The process's one MPI library, loaded on first use: the one that HVDCPP_MPI_LIBRARY names, else one that
/// is loaded already, else the launcher's own, else that of a wheel installed beside hvdcpp, else one on the
/// system's paths. Throws, saying where it looked, if there is none or if it does not suit the launcher.
Library& load(const Expectation& expected);

inline bool is_intel(const Library& library) { return library.description().starts_with("Intel"); }

/// What `load` has returned, if that is initialised and not yet finalised; else null.
Library* running();

/// The path of the MPI library that this process has loaded, by whatever means; empty if there is none.
std::string loaded_library();

/// Intel's wheels keep libfabric's providers in a folder that it does not search. If there is one beside
/// `library`, this adds it to FI_PROVIDER_PATH.
void add_fabric_providers(const std::filesystem::path& library);

/// Where `load` would look for files of these names, in order: those that exist, and then the bare names.
std::vector<std::string> places_of(const std::vector<std::string>& names);

}  // namespace hvd::ops::mpi
