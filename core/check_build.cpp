#include "core/check_build.h"

#include "core/options.h"
#include "ops/base/error.h"
#include "ops/ccl/loader.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/workers.h"
#include "ops/cuda/driver.h"
#include "ops/mpi/loader.h"
#include "ops/nccl/api.h"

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

Finding probe_ccl() try {
  return {"oneCCL", true, ops::ccl::description(ops::ccl::load())};
} catch (const Error& error) {
  return {"oneCCL", false, error.what()};
}

Finding probe_tbb() {
  const std::string& failure = ops::cpu::Workers::unavailable();
  if (failure.empty()) return {"oneTBB", true, "large reductions use all of a rank's cores"};
  return {
      "oneTBB", false,
      cat(failure,
          ". Reductions use one core a rank. Install oneTBB (pip install tbb, or apt install libtbb-dev); "
          "if libhvdcpp_tbb.so is what is missing, then build hvdcpp again from source.")};
}

Finding probe_cuda() try {
  const int gpus = ops::cuda::count_gpus();
  return {"CUDA", true,
          cat(gpus, gpus == 1 ? " GPU" : " GPUs", ", driver for CUDA ", ops::cuda::driver_version())};
} catch (const Error& error) {
  return {"CUDA", false, error.what()};
}

Finding probe_nccl() try {
  const ops::nccl::Api api(Options::from_environment().nccl_library);
  return {"NCCL", true, cat("version ", ops::nccl::version_text(api.version))};
} catch (const Error& error) {
  return {"NCCL", false,
          cat(error.what(),
              ". Install NCCL, which the CUDA builds of most frameworks bring, or set HVDCPP_NCCL_LIBRARY to "
              "its path.")};
}

}  // namespace

std::vector<Finding> probe_backends() {
  return {probe_shared_memory(), probe_mpi(), probe_ccl(), probe_tbb(), probe_cuda(), probe_nccl()};
}

}  // namespace hvd::core
