#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace hvd::ops {

enum class DType : uint8_t {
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

struct DTypeInfo {
  std::string_view name;
  size_t size;
};

inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
});

constexpr size_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].size; }
constexpr std::string_view name_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }
constexpr bool is_integer(DType dtype) { return dtype <= DType::kInt64; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::kComplex32; }

/// The dtype of a complex number's two parts; any other dtype is its own.
constexpr DType real_part(DType dtype) {
  switch (dtype) {
    case DType::kComplex32: return DType::kFloat16;
    case DType::kComplex64: return DType::kFloat32;
    case DType::kComplex128: return DType::kFloat64;
    default: return dtype;
  }
}

}  // namespace hvd::ops
