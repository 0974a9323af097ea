#pragma once

#include <array>
#include <climits>
#include <cstddef>

#include "ops/cuda/library.h"
#include "ops/cuda/stream.h"

struct ncclComm;

/// The part of nccl.h that is in use, so that a build needs no NCCL. A test compares it with the real header.
namespace hvd::ops::nccl {

/// 2.17, whose layout Config has.
inline constexpr int kOldestVersion = 21700;
/// 2.22, from which on an abort can be part of a group, and a first collective connects to its peers.
inline constexpr int kGroupedAbortVersion = 22200;

enum Result : int { kSuccess = 0, kInProgress = 7 };
enum class Op : int { kSum, kProduct, kMax, kMin, kAverage };
enum class Type : int {
  kInt8,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16,
};

using UniqueId = std::array<char, 128>;

/// NCCL gives the fields of later versions their defaults.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = INT_MIN;
  int cluster_size = INT_MIN;
  int min_blocks = INT_MIN;
  int max_blocks = INT_MIN;
  const char* network = nullptr;
};

template <class... Args>
using Call = cuda::Symbol<Result, Args...>;

struct Api {
  /// An empty path finds the usual library. Throws, with the reason, if it cannot be loaded or is too old.
  explicit Api(const std::string& path) : library(path.empty() ? "libnccl.so.2" : path) {
    get_version.call(&version);
    if (version < kOldestVersion) fail(ErrorCode::kUnsupported, "this NCCL is older than 2.17");
  }

  cuda::Library library;
  int version = 0;

  Call<int*> get_version{library, "ncclGetVersion"};
  cuda::Symbol<const char*, Result> get_error_string{library, "ncclGetErrorString"};
  cuda::Symbol<const char*, ncclComm*> get_last_error{library, "ncclGetLastError"};

  Call<UniqueId*> get_unique_id{library, "ncclGetUniqueId"};
  Call<ncclComm**, int, UniqueId, int, Config*> init{library, "ncclCommInitRankConfig"};
  Call<ncclComm*, Result*> get_async_error{library, "ncclCommGetAsyncError"};
  Call<ncclComm*> finalize{library, "ncclCommFinalize"};
  Call<ncclComm*> destroy{library, "ncclCommDestroy"};
  Call<ncclComm*> abort{library, "ncclCommAbort"};

  Call<> group_start{library, "ncclGroupStart"};
  Call<> group_end{library, "ncclGroupEnd"};
  Call<const void*, void*, size_t, Type, Op, ncclComm*, cuda::Stream> allreduce{library, "ncclAllReduce"};
  Call<const void*, void*, size_t, Type, Op, int, ncclComm*, cuda::Stream> reduce{library, "ncclReduce"};
  Call<const void*, void*, size_t, Type, Op, ncclComm*, cuda::Stream> reducescatter{library,
                                                                                    "ncclReduceScatter"};
  Call<const void*, void*, size_t, Type, ncclComm*, cuda::Stream> allgather{library, "ncclAllGather"};
  Call<const void*, void*, size_t, Type, int, ncclComm*, cuda::Stream> broadcast{library, "ncclBroadcast"};
  Call<const void*, size_t, Type, int, ncclComm*, cuda::Stream> send{library, "ncclSend"};
  Call<void*, size_t, Type, int, ncclComm*, cuda::Stream> receive{library, "ncclRecv"};
};

/// "2.20.5".
inline std::string version_text(int version) {
  return cat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

}  // namespace hvd::ops::nccl
