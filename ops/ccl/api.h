#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "ops/cuda/library.h"

/// The part of oneCCL's C API that is in use, so that a build needs no oneCCL.
namespace hvd::ops::ccl {

enum Result : int { kSuccess = 0 };
enum class Op : int { kSum, kProduct, kMax, kMin };
enum class Type : int { kUInt8 = 1, kInt32 = 2, kInt64 = 4, kFloat32 = 7, kFloat64 = 8 };

struct OpaqueComm;
using Comm = OpaqueComm*;
using UniqueId = std::array<char, 4096>;
/// Null for host memory. A call then returns once its result is there.
using Stream = void*;

template <class... Args>
using Call = cuda::Symbol<Result, Args...>;

struct Api {
  explicit Api(const std::string& file) : path(file), library(file) {}

  std::string path;
  cuda::Library library;

  Call<int*> get_version{library, "onecclGetVersion"};
  cuda::Symbol<const char*, Result> get_error_string{library, "onecclGetErrorString"};
  Call<UniqueId*> get_unique_id{library, "onecclGetUniqueId"};
  Call<Comm*, size_t, UniqueId, int> init{library, "onecclCommInitRank"};

  Call<void*, void*, size_t, Type, Op, Comm, Stream> allreduce{library, "onecclAllReduce"};
  Call<const void*, void*, size_t, Type, Op, Comm, Stream> reducescatter{library, "onecclReduceScatter"};
  Call<const void*, void*, size_t, Type, Comm, Stream> allgather{library, "onecclAllGather"};
  Call<const void*, void*, size_t, Type, int, Comm, Stream> broadcast{library, "onecclBroadcast"};
};

}  // namespace hvd::ops::ccl
