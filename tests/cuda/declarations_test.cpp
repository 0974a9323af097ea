// The runtime declares the driver's and NCCL's calls by itself. These tests hold them against the real
// headers.

#include <nccl.h>

#include "core/check_build.h"
#include "ops/cuda/driver.h"
#include "ops/nccl/api.h"
#include "tests/cuda/gpu_rank.h"

namespace hvd::test {
namespace {

namespace cuda = ops::cuda;
namespace nccl = ops::nccl;

template <class T>
constexpr bool kIsOpaque = !requires {
  sizeof(T);
};

/// Whether two types are passed alike. A device address is an integer in cuda.h, and a pointer here.
template <class Ours, class Real>
constexpr bool is_passed_like() {
  if constexpr (std::is_same_v<Ours, Real>) {
    return true;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Real>) {
    using Target = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    using RealTarget = std::remove_cv_t<std::remove_pointer_t<Real>>;
    if constexpr (std::is_void_v<RealTarget>) return std::is_same_v<Target, std::byte>;
    // A configuration states its own size.
    return std::is_same_v<Target, nccl::Config> || is_passed_like<Target, RealTarget>();
  } else if constexpr (kIsOpaque<Ours> || kIsOpaque<Real>) {
    return false;
  } else {
    return sizeof(Ours) == sizeof(Real) && std::is_class_v<Ours> == std::is_class_v<Real> &&
           (!std::is_pointer_v<Ours> || std::is_same_v<Real, CUdeviceptr>)&&!std::is_pointer_v<Real>;
  }
}

/// Returns 1, to be counted. `real` only lends its type.
template <class Result, class... Args, class RealResult, class... RealArgs>
int expect_declared(const cuda::Symbol<Result, Args...>& ours, const char* name,
                    RealResult (*real)(RealArgs...)) {
  static_assert(is_passed_like<Result, RealResult>() && (is_passed_like<Args, RealArgs>() && ...));
  EXPECT_STREQ(ours.name, name);
  EXPECT_EQ(reinterpret_cast<void*>(ours.call), reinterpret_cast<void*>(real)) << name;
  return 1;
}

// The second macro sees a name after the header has renamed it, as it does cuEventDestroy to
// cuEventDestroy_v2.
#define DECLARED(ours, real) DECLARED_AS(ours, real)
#define DECLARED_AS(ours, real) expect_declared(ours, #real, real)

constexpr size_t kSymbolSize = sizeof(cuda::Symbol<int>);

TEST(Declarations, EveryDriverCallMatchesTheHeader) {
  const cuda::Driver& ours = cuda::driver();
  const int checked =
      DECLARED(ours.init, cuInit) + DECLARED(ours.get_version, cuDriverGetVersion) +
      DECLARED(ours.get_error_string, cuGetErrorString) + DECLARED(ours.count_devices, cuDeviceGetCount) +
      DECLARED(ours.get_device, cuDeviceGet) + DECLARED(ours.get_uuid, cuDeviceGetUuid) +
      DECLARED(ours.retain_context, cuDevicePrimaryCtxRetain) +
      DECLARED(ours.release_context, cuDevicePrimaryCtxRelease) +
      DECLARED(ours.push_context, cuCtxPushCurrent) + DECLARED(ours.pop_context, cuCtxPopCurrent) +
      DECLARED(ours.get_priority_range, cuCtxGetStreamPriorityRange) +
      DECLARED(ours.create_stream, cuStreamCreateWithPriority) +
      DECLARED(ours.destroy_stream, cuStreamDestroy) + DECLARED(ours.query_stream, cuStreamQuery) +
      DECLARED(ours.synchronize_stream, cuStreamSynchronize) +
      DECLARED(ours.get_capture_status, cuStreamIsCapturing) + DECLARED(ours.wait_event, cuStreamWaitEvent) +
      DECLARED(ours.create_event, cuEventCreate) + DECLARED(ours.destroy_event, cuEventDestroy) +
      DECLARED(ours.record_event, cuEventRecord) + DECLARED(ours.query_event, cuEventQuery) +
      DECLARED(ours.create_pool, cuMemPoolCreate) + DECLARED(ours.destroy_pool, cuMemPoolDestroy) +
      DECLARED(ours.set_pool_attribute, cuMemPoolSetAttribute) +
      DECLARED(ours.allocate, cuMemAllocFromPoolAsync) + DECLARED(ours.free, cuMemFreeAsync) +
      DECLARED(ours.allocate_pinned, cuMemAllocHost) + DECLARED(ours.free_pinned, cuMemFreeHost) +
      DECLARED(ours.copy_on_device, cuMemcpyDtoDAsync) + DECLARED(ours.copy_to_device, cuMemcpyHtoDAsync) +
      DECLARED(ours.copy_to_host, cuMemcpyDtoHAsync) + DECLARED(ours.load_module, cuModuleLoadData) +
      DECLARED(ours.unload_module, cuModuleUnload) + DECLARED(ours.get_function, cuModuleGetFunction) +
      DECLARED(ours.exchange_capture_mode, cuThreadExchangeStreamCaptureMode) +
      DECLARED(ours.launch, cuLaunchKernel);
  EXPECT_EQ(checked, (sizeof(ours) - sizeof(ours.library)) / kSymbolSize)
      << "a call is missing from this list";
}

TEST(Declarations, EveryNcclCallMatchesTheHeader) {
  const nccl::Api ours("");
  const int checked =
      DECLARED(ours.get_version, ncclGetVersion) + DECLARED(ours.get_error_string, ncclGetErrorString) +
      DECLARED(ours.get_last_error, ncclGetLastError) + DECLARED(ours.get_unique_id, ncclGetUniqueId) +
      DECLARED(ours.init, ncclCommInitRankConfig) + DECLARED(ours.get_async_error, ncclCommGetAsyncError) +
      DECLARED(ours.finalize, ncclCommFinalize) + DECLARED(ours.destroy, ncclCommDestroy) +
      DECLARED(ours.abort, ncclCommAbort) + DECLARED(ours.group_start, ncclGroupStart) +
      DECLARED(ours.group_end, ncclGroupEnd) + DECLARED(ours.allreduce, ncclAllReduce) +
      DECLARED(ours.reduce, ncclReduce) + DECLARED(ours.reducescatter, ncclReduceScatter) +
      DECLARED(ours.allgather, ncclAllGather) + DECLARED(ours.broadcast, ncclBroadcast) +
      DECLARED(ours.send, ncclSend) + DECLARED(ours.receive, ncclRecv);
  EXPECT_EQ(checked, (sizeof(ours) - sizeof(ours.library)) / kSymbolSize)
      << "a call is missing from this list";
}

constexpr bool equal(auto ours, auto real) { return static_cast<long>(ours) == static_cast<long>(real); }

static_assert(equal(cuda::kSuccess, CUDA_SUCCESS) && equal(cuda::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY) &&
              equal(cuda::kDeinitialized, CUDA_ERROR_DEINITIALIZED) &&
              equal(cuda::kNotReady, CUDA_ERROR_NOT_READY));
static_assert(equal(cuda::kStreamNonBlocking, CU_STREAM_NON_BLOCKING) &&
              equal(cuda::kEventDisableTiming, CU_EVENT_DISABLE_TIMING) &&
              equal(cuda::kPoolReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) &&
              equal(cuda::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED) &&
              equal(cuda::kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE));
static_assert(equal(nccl::kSuccess, ncclSuccess) && equal(nccl::kInProgress, ncclInProgress) &&
              equal(nccl::kOldestVersion, NCCL_VERSION(2, 17, 0)));
static_assert(equal(nccl::Op::kSum, ncclSum) && equal(nccl::Op::kProduct, ncclProd) &&
              equal(nccl::Op::kMax, ncclMax) && equal(nccl::Op::kMin, ncclMin) &&
              equal(nccl::Op::kAverage, ncclAvg));
static_assert(equal(nccl::Type::kInt8, ncclInt8) && equal(nccl::Type::kUInt8, ncclUint8) &&
              equal(nccl::Type::kInt32, ncclInt32) && equal(nccl::Type::kUInt32, ncclUint32) &&
              equal(nccl::Type::kInt64, ncclInt64) && equal(nccl::Type::kUInt64, ncclUint64) &&
              equal(nccl::Type::kFloat16, ncclFloat16) && equal(nccl::Type::kFloat32, ncclFloat32) &&
              equal(nccl::Type::kFloat64, ncclFloat64) && equal(nccl::Type::kBFloat16, ncclBfloat16));

TEST(Declarations, TheConfigurationIsTheStartOfTheRealOne) {
  ncclConfig_t real = NCCL_CONFIG_INITIALIZER;
  real.size = offsetof(ncclConfig_t, splitShare);  // The first field that came after 2.17.
  real.version = NCCL_VERSION(2, 17, 0);
  const nccl::Config ours;
  ASSERT_EQ(sizeof(ours), real.size);
  EXPECT_EQ(std::memcmp(&ours, reinterpret_cast<const char*>(&real), sizeof(ours)), 0);
}

TEST(Declarations, TheRealNcclHasEverySymbol) {
  const nccl::Api real(HVDCPP_REAL_NCCL);
  EXPECT_EQ(real.version, NCCL_VERSION_CODE);
  EXPECT_STREQ(real.get_error_string.call(nccl::kInProgress), "NCCL operation in progress");
}

TEST(Declarations, ALibraryWithoutACallIsRefusedByThatCallsName) {
  EXPECT_TRUE(fails(ErrorCode::kUnsupported, "it has no ncclGetVersion", [] { nccl::Api("libm.so.6"); }));
}

TEST(Declarations, TheProbeReportsTheLibrariesThatAreLoaded) {
  std::vector<std::string> found;
  for (const Finding& finding : probe_backends()) {
    if (finding.available) found.push_back(cat(finding.name, ": ", finding.detail));
  }
  EXPECT_THAT(found, testing::IsSupersetOf({cat("CUDA: 8 GPUs, driver for CUDA 12.0"),
                                            cat("NCCL: version 2.", NCCL_MINOR, ".", NCCL_PATCH)}));
}

}  // namespace
}  // namespace hvd::test
