#pragma once

#include <cstdint>

struct CUstream_st;

/// The enumerations of the API. Their numbers never change.
namespace hvd {

enum class DType : int32_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
};

/// The bitwise ops are for integers and bools, and take no scale factors.
enum class Op : int32_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct, kBitAnd, kBitOr, kBitXor };

/// In place of a rank, for a receive that takes the next message from any member.
inline constexpr int kAnySource = -1;

/// The dtype in which an optimizer's real gradients travel.
enum class Compression : int32_t { kNone, kFloat16, kBFloat16, kInt8 };

/// kAuto is shared memory within a host and MPI between hosts. kCcl is oneCCL.
enum class Backend : int32_t { kAuto, kSharedMemory, kMpi, kCcl };

/// What an optimizer does when the ranks' weights differ.
enum class ReplicaCheck : int32_t { kError, kWarn, kOff };

enum class LogLevel : int32_t { kTrace, kDebug, kInfo, kWarning, kError, kFatal };

/// The same type as cudaStream_t and CUstream. Null is the default stream.
using CudaStream = CUstream_st*;

/// Where memory is: `Device::cpu()` or `Device::cuda(index)`.
struct Device {
  /// Negative for the host.
  int32_t gpu = -1;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int32_t index) { return {index}; }
  constexpr bool is_cuda() const { return gpu >= 0; }
  bool operator==(const Device&) const = default;
};

}  // namespace hvd
