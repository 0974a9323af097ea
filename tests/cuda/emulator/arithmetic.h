#pragma once

#include <nccl.h>

#include <cmath>
#include <cstring>
#include <span>
#include <string>

#include "ops/cpu/half.h"
#include "tests/cuda/emulator/device.h"

/// Reductions as NCCL does them: each step is rounded to the data type, and min and max drop a NaN.
namespace hvd::emulator {

/// Calls `visit` with a value of the stored type and one of the type that computes.
template <class Visit>
void with_type(ncclDataType_t type, const Visit& visit) {
  switch (type) {
    case ncclInt8: return visit(int8_t{}, int64_t{});
    case ncclUint8: return visit(uint8_t{}, uint64_t{});
    case ncclInt32: return visit(int32_t{}, int64_t{});
    case ncclUint32: return visit(uint32_t{}, uint64_t{});
    case ncclInt64: return visit(int64_t{}, int64_t{});
    case ncclUint64: return visit(uint64_t{}, uint64_t{});
    case ncclFloat16: return visit(ops::cpu::Float16{}, float{});
    case ncclBfloat16: return visit(ops::cpu::BFloat16{}, float{});
    case ncclFloat32: return visit(float{}, float{});
    case ncclFloat64: return visit(double{}, double{});
    default: require(false, "the data type is one that every NCCL has");
  }
}

inline size_t size_of(ncclDataType_t type) {
  size_t size = 0;
  with_type(type, [&](auto stored, auto) { size = sizeof(stored); });
  return size;
}

template <class Value>
Value apply(ncclRedOp_t op, Value a, Value b) {
  if (op == ncclMin) return b < a || a != a ? b : a;
  if (op == ncclMax) return b > a || a != a ? b : a;
  using Wrapping = std::conditional_t<std::is_integral_v<Value>, uint64_t, Value>;
  const auto x = static_cast<Wrapping>(a);
  const auto y = static_cast<Wrapping>(b);
  return static_cast<Value>(op == ncclSum ? x + y : x * y);
}

/// NCCL averages floats by multiplying each term with the rounded reciprocal, and then summing.
inline void premultiply(std::string& term, ncclDataType_t type, int ranks) {
  require(type == ncclFloat32, "only float32 is averaged");
  const auto factor = static_cast<float>(1.0 / ranks);
  for (float& value : std::span(reinterpret_cast<float*>(term.data()), term.size() / sizeof(float)))
    value *= factor;
}

inline void accumulate(std::string& total, const std::string& term, ncclDataType_t type, ncclRedOp_t op) {
  require(op == ncclSum || op == ncclProd || op == ncclMin || op == ncclMax,
          "the op is one of the plain four");
  with_type(type, [&]<class T, class Value>(T, Value) {
    auto* totals = reinterpret_cast<T*>(total.data());
    const auto* terms = reinterpret_cast<const T*>(term.data());
    for (size_t i = 0, count = total.size() / sizeof(T); i < count; ++i) {
      totals[i] = static_cast<T>(apply(op, static_cast<Value>(totals[i]), static_cast<Value>(terms[i])));
    }
  });
}

}  // namespace hvd::emulator
