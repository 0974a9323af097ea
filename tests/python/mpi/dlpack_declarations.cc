// Compiles only if bindings/python/native/dlpack_abi.h agrees with torch's dlpack.h.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and member names.
#include <ATen/dlpack.h>

#include <cstddef>
#include <type_traits>

#include "bindings/python/native/dlpack_abi.h"

namespace hvd::python::dlpack {

#define CHECK_PLACE(Ours, ours, Theirs, theirs)                    \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs)); \
  static_assert(sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs))
#define CHECK_FIELD(Ours, ours, Theirs, theirs) \
  CHECK_PLACE(Ours, ours, Theirs, theirs);      \
  static_assert(std::is_same_v<decltype(Ours{}.ours), decltype(Theirs{}.theirs)>)

static_assert(sizeof(Tensor) == sizeof(DLTensor));
CHECK_FIELD(Tensor, data, DLTensor, data);
CHECK_PLACE(Tensor, device_type, DLTensor, device.device_type);
CHECK_FIELD(Tensor, device_id, DLTensor, device.device_id);
CHECK_FIELD(Tensor, ndim, DLTensor, ndim);
CHECK_FIELD(Tensor, code, DLTensor, dtype.code);
CHECK_FIELD(Tensor, bits, DLTensor, dtype.bits);
CHECK_FIELD(Tensor, lanes, DLTensor, dtype.lanes);
CHECK_FIELD(Tensor, shape, DLTensor, shape);
CHECK_FIELD(Tensor, strides, DLTensor, strides);
CHECK_FIELD(Tensor, byte_offset, DLTensor, byte_offset);

static_assert(sizeof(ManagedTensor) == sizeof(DLManagedTensor));
CHECK_PLACE(ManagedTensor, tensor, DLManagedTensor, dl_tensor);
CHECK_FIELD(ManagedTensor, context, DLManagedTensor, manager_ctx);
CHECK_PLACE(ManagedTensor, deleter, DLManagedTensor, deleter);
static_assert(std::is_same_v<decltype(DLManagedTensor::deleter), void (*)(DLManagedTensor*)>);

static_assert(sizeof(VersionedTensor) == sizeof(DLManagedTensorVersioned));
CHECK_FIELD(VersionedTensor, version.major, DLManagedTensorVersioned, version.major);
CHECK_FIELD(VersionedTensor, version.minor, DLManagedTensorVersioned, version.minor);
CHECK_FIELD(VersionedTensor, context, DLManagedTensorVersioned, manager_ctx);
CHECK_PLACE(VersionedTensor, deleter, DLManagedTensorVersioned, deleter);
CHECK_FIELD(VersionedTensor, flags, DLManagedTensorVersioned, flags);
CHECK_PLACE(VersionedTensor, tensor, DLManagedTensorVersioned, dl_tensor);

CHECK_PLACE(ExchangeApi, version, DLPackExchangeAPI, header.version);
CHECK_PLACE(ExchangeApi, make_object, DLPackExchangeAPI, managed_tensor_to_py_object_no_sync);
CHECK_PLACE(ExchangeApi, view_object, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
static_assert(
    std::is_same_v<DLPackManagedTensorToPyObjectNoSync, int (*)(DLManagedTensorVersioned*, void**)>);
static_assert(std::is_same_v<DLPackDLTensorFromPyObjectNoSync, int (*)(void*, DLTensor*)>);

constexpr bool equal(int ours, int theirs) { return ours == theirs; }

static_assert(equal(kCpu, kDLCPU) && equal(kCuda, kDLCUDA) && equal(kCudaHost, kDLCUDAHost));
static_assert(equal(kInt, kDLInt) && equal(kUInt, kDLUInt) && equal(kBool, kDLBool));
static_assert(equal(kFloat, kDLFloat) && equal(kBfloat, kDLBfloat) && equal(kComplex, kDLComplex));

}  // namespace hvd::python::dlpack
// NOLINTEND(bugprone-macro-parentheses)
