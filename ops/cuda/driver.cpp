#include "ops/cuda/driver.h"

namespace hvd::ops::cuda {
namespace {

/// The CUDA version of the compiler that made kernels.ptx. An older driver cannot load it.
constexpr int kOldestVersion = 12000;

int version_code() {
  int version = 0;
  driver().get_version(&version);
  return version;
}

}  // namespace

void fail_call(const char* name, Result result) {
  const char* text = nullptr;
  driver().get_error_string.call(result, &text);
  fail(ErrorCode::kSystem, name, " failed with CUDA error ", static_cast<int>(result), " (",
       text != nullptr ? text : "unknown", ")");
}

const Driver& driver() {
  static const auto* const kDriver = new Driver;  // Never destroyed: a tensor may be freed very late.
  return *kDriver;
}

int count_gpus() try {
  driver().init(0);
  if (version_code() < kOldestVersion)
    fail(ErrorCode::kUnsupported, "this one is for CUDA ", driver_version());
  int count = 0;
  driver().count_devices(&count);
  return count;
} catch (const Error& error) {
  fail(ErrorCode::kUnsupported, "CUDA tensors need a GPU and a driver for CUDA 12 or later: ", error.what(),
       ". Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
}

std::string driver_version() {
  const int version = version_code();
  return cat(version / 1000, ".", version % 1000 / 10);
}

}  // namespace hvd::ops::cuda
