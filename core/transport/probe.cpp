#include "core/transport/probe.h"

#include "ops/cpu/kernels.h"
#include "ops/cpu/workers.h"
#include "ops/error.h"
#include "ops/mpi/loader.h"

namespace hvd::core {
namespace {

Finding probe_shared_memory() {
  const ops::cpu::Isa isa = ops::cpu::best_isa();
  const char* kernels = isa == ops::cpu::Isa::kAvx512 ? "AVX-512"
                        : isa == ops::cpu::Isa::kAvx2 ? "AVX2"
                                                      : "portable";
  return {"shared memory", true, cat("built in, with ", kernels, " kernels")};
}

Finding probe_mpi() {
  try {
    return {"MPI", true, ops::mpi::load({}).description()};
  } catch (const ops::Error& error) {
    return {"MPI", false, error.what()};
  }
}

Finding probe_tbb() {
  const std::string& failure = ops::cpu::Workers::unavailable();
  if (failure.empty()) return {"oneTBB", true, "large reductions use all of a rank's cores"};
  return {
      "oneTBB", false,
      cat(failure, ". Reductions use one core a rank; install oneTBB (libtbb-dev) and then hvdcpp again.")};
}

}  // namespace

std::vector<Finding> probe_backends() { return {probe_shared_memory(), probe_mpi(), probe_tbb()}; }

}  // namespace hvd::core
