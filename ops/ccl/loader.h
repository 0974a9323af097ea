#pragma once

#include "ops/ccl/api.h"

namespace hvd::ops::ccl {

/// The process's one oneCCL, with its plug-in for host memory, loaded on first use: the one that
/// HVDCPP_CCL_LIBRARY names, else one that is loaded already, else the one under CCL_ROOT, else one where MPI
/// would be looked for. Throws, saying how to install it, if there is none.
const Api& load();

/// Its version and its path.
std::string description(const Api& api);

/// Where this process is in its job.
struct Place {
  int local_rank = 0;
  int local_size = 1;
  bool spans_hosts = false;
};

/// Sets those of oneCCL's variables that the user has not set. oneCCL reads them once, when its first
/// communicator is made. If the job uses MPI, that must have started by now.
void configure(const Api& api, const Place& place);

}  // namespace hvd::ops::ccl
