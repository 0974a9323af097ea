#pragma once

#include <cstdint>

/// The DLPack structures. Capsules hold the unversioned ones, which every torch from 2.4 on exchanges. A test
/// compares them with the real header.
namespace hvd::python::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4, kComplex = 5, kBool = 6 };

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct ManagedTensor {
  Tensor tensor;
  void* context;
  void (*deleter)(ManagedTensor*);
};

struct Version {
  uint32_t major;
  uint32_t minor;
};
/// The last one in which a row-major tensor needs no strides.
inline constexpr Version kVersion{1, 1};

struct VersionedTensor {
  Version version;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

/// A type's `__dlpack_c_exchange_api__`. A function that fails returns -1, with a Python error set.
struct ExchangeApi {
  Version version;
  void* older_api;
  void* allocate;
  void* export_object;
  int (*make_object)(VersionedTensor* tensor, void** object);
  int (*view_object)(void* object, Tensor* tensor);  ///< May be null.
};

}  // namespace hvd::python::dlpack
