// Compiles only if the handlers' own declarations fit the header that jaxlib ships.

#include "bindings/python/native/graph/xla_ffi.h"
#include "xla/ffi/api/c_api.h"

namespace hvd::python::xla {

#define SAME_AS(Ours, ours, Real, real)                                   \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Real, real) && \
                sizeof(Ours::ours) == sizeof(XLA_FFI_##Real::real))
#define SAME(Ours, Real, field) SAME_AS(Ours, field, Real, field)
// XLA refuses arguments that claim to be smaller than it expects.
#define COVERS(Ours, Real) static_assert(sizeof(Ours) >= sizeof(XLA_FFI_##Real))
#define EQUAL(ours, real) static_assert(static_cast<int>(ours) == XLA_FFI_##real)

static_assert(XLA_FFI_API_MAJOR == 0);

// Later versions rename this type.
using XLA_FFI_Base = decltype(XLA_FFI_Metadata_Extension::extension_base);

SAME(Extension, Base, type);
SAME(Header, CallFrame, struct_size);
SAME(Header, CallFrame, extension_start);
SAME(Version, Api_Version, major_version);
SAME(Version, Api_Version, minor_version);
SAME(Metadata, Metadata, api_version);
SAME(Metadata, Metadata, traits);
SAME(MetadataExtension, Metadata_Extension, metadata);
SAME(ByteSpan, ByteSpan, ptr);
SAME(ByteSpan, ByteSpan, len);
SAME(Scalar, Scalar, dtype);
SAME(Scalar, Scalar, value);
SAME(Array, Array, dtype);
SAME(Array, Array, size);
SAME(Array, Array, data);
SAME(Buffer, Buffer, dtype);
SAME(Buffer, Buffer, data);
SAME(Buffer, Buffer, rank);
SAME(Buffer, Buffer, dims);
SAME(Buffers, Args, size);
SAME(Buffers, Rets, size);
SAME_AS(Buffers, buffers, Args, args);
SAME_AS(Buffers, buffers, Rets, rets);
SAME(Attributes, Attrs, size);
SAME(Attributes, Attrs, types);
SAME(Attributes, Attrs, names);
SAME(Attributes, Attrs, attrs);
SAME(CallFrame, CallFrame, api);
SAME(CallFrame, CallFrame, ctx);
SAME(CallFrame, CallFrame, stage);
SAME(CallFrame, CallFrame, args);
SAME(CallFrame, CallFrame, rets);
SAME(CallFrame, CallFrame, attrs);
SAME(CallFrame, CallFrame, future);

COVERS(ErrorCreateArgs, Error_Create_Args);
SAME(ErrorCreateArgs, Error_Create_Args, message);
SAME(ErrorCreateArgs, Error_Create_Args, errc);
COVERS(ErrorArgs, Error_Destroy_Args);
SAME(ErrorArgs, Error_Destroy_Args, error);
COVERS(RegisterArgs, Handler_Register_Args);
SAME(RegisterArgs, Handler_Register_Args, name);
SAME(RegisterArgs, Handler_Register_Args, platform);
static_assert(offsetof(RegisterArgs, execute) == offsetof(XLA_FFI_Handler_Register_Args, bundle.execute));
COVERS(StreamArgs, Stream_Get_Args);
SAME(StreamArgs, Stream_Get_Args, ctx);
SAME(StreamArgs, Stream_Get_Args, stream);
COVERS(DeviceOrdinalArgs, DeviceOrdinal_Get_Args);
SAME(DeviceOrdinalArgs, DeviceOrdinal_Get_Args, ctx);
SAME(DeviceOrdinalArgs, DeviceOrdinal_Get_Args, device_ordinal);
COVERS(FutureArgs, Future_SetError_Args);
SAME(FutureArgs, Future_Create_Args, future);
SAME(FutureArgs, Future_SetAvailable_Args, future);
SAME(FutureArgs, Future_SetError_Args, future);
SAME(FutureArgs, Future_SetError_Args, error);

#if XLA_FFI_API_MINOR < 4
#define GET_MESSAGE XLA_FFI_Error_GetMessage
using XLA_FFI_MessageArgs = XLA_FFI_Error_GetMessage_Args;
#else
#define GET_MESSAGE XLA_FFI_Error_GetDetails
using XLA_FFI_MessageArgs = XLA_FFI_Error_GetDetails_Args;
#endif
COVERS(ErrorArgs, MessageArgs);
SAME(ErrorArgs, MessageArgs, error);
SAME(ErrorArgs, MessageArgs, message);

SAME(Api, Api, api_version);
SAME_AS(Api, error_create, Api, XLA_FFI_Error_Create);
SAME_AS(Api, error_get_message, Api, GET_MESSAGE);
SAME_AS(Api, error_destroy, Api, XLA_FFI_Error_Destroy);
SAME_AS(Api, handler_register, Api, XLA_FFI_Handler_Register);
SAME_AS(Api, stream_get, Api, XLA_FFI_Stream_Get);
SAME_AS(Api, future_create, Api, XLA_FFI_Future_Create);
SAME_AS(Api, future_set_available, Api, XLA_FFI_Future_SetAvailable);
SAME_AS(Api, future_set_error, Api, XLA_FFI_Future_SetError);
SAME_AS(Api, device_ordinal_get, Api, XLA_FFI_DeviceOrdinal_Get);

EQUAL(kMetadataExtension, Extension_Metadata);
EQUAL(kExecuteStage, ExecutionStage_EXECUTE);
EQUAL(Code::kUnknown, Error_Code_UNKNOWN);
EQUAL(Code::kInvalidArgument, Error_Code_INVALID_ARGUMENT);
EQUAL(Code::kFailedPrecondition, Error_Code_FAILED_PRECONDITION);
EQUAL(AttributeType::kArray, AttrType_ARRAY);
EQUAL(AttributeType::kScalar, AttrType_SCALAR);
EQUAL(AttributeType::kString, AttrType_STRING);
EQUAL(DataType::kBool, DataType_PRED);
EQUAL(DataType::kInt8, DataType_S8);
EQUAL(DataType::kInt16, DataType_S16);
EQUAL(DataType::kInt32, DataType_S32);
EQUAL(DataType::kInt64, DataType_S64);
EQUAL(DataType::kUInt8, DataType_U8);
EQUAL(DataType::kUInt16, DataType_U16);
EQUAL(DataType::kUInt32, DataType_U32);
EQUAL(DataType::kUInt64, DataType_U64);
EQUAL(DataType::kFloat16, DataType_F16);
EQUAL(DataType::kBFloat16, DataType_BF16);
EQUAL(DataType::kFloat32, DataType_F32);
EQUAL(DataType::kFloat64, DataType_F64);
EQUAL(DataType::kComplex64, DataType_C64);
EQUAL(DataType::kComplex128, DataType_C128);
EQUAL(DataType::kToken, DataType_TOKEN);

}  // namespace hvd::python::xla
