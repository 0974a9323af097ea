#pragma once

#include "tests/cuda/emulator/device.h"

/// What NCCL expects of its caller. nccl.cpp has hvdcpp's rules, which nccl_for_torch.cpp replaces with
/// torch's.
namespace hvd::emulator {

int callers_gpu();
CUstream_st& callers_stream(CUstream stream);

}  // namespace hvd::emulator
