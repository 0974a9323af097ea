#pragma once

#include <cstddef>
#include <cstdint>

/// The part of XLA's foreign function interface that the handlers use, so that the build needs no XLA.
/// tests/python/frameworks/jax_adapter/declarations.cpp holds it against the header that jaxlib ships.
namespace hvd::python::xla {

struct Error;
struct Future;
struct Context;
struct CallFrame;

inline constexpr int kMetadataExtension = 1;
inline constexpr int kExecuteStage = 3;

enum class Code : int { kUnknown = 2, kInvalidArgument = 3, kFailedPrecondition = 9 };
enum class AttributeType : int { kArray = 1, kScalar = 3, kString = 4 };

enum class DataType : int {
  kBool = 1,
  kInt8 = 2,
  kInt16 = 3,
  kInt32 = 4,
  kInt64 = 5,
  kUInt8 = 6,
  kUInt16 = 7,
  kUInt32 = 8,
  kUInt64 = 9,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kComplex64 = 15,
  kBFloat16 = 16,
  kToken = 17,
  kComplex128 = 18,
};

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

/// Most structs begin with their size, by which each side knows the fields that the other has.
struct Header {
  size_t struct_size;
  Extension* extension_start = nullptr;
};

struct Version {
  Header header;
  int major_version;
  int minor_version;
};

struct Metadata {
  size_t struct_size;
  Version api_version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension extension_base;
  Metadata* metadata;
};

struct ByteSpan {
  const char* ptr;
  size_t len;
};

struct Scalar {
  DataType dtype;
  void* value;
};

struct Array {
  DataType dtype;
  size_t size;
  void* data;
};

struct Buffer {
  Header header;
  DataType dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};

/// The operands, or the results.
struct Buffers {
  Header header;
  int64_t size;
  int* types;
  Buffer** buffers;
};

struct Attributes {
  Header header;
  int64_t size;
  AttributeType* types;
  ByteSpan** names;
  void** attrs;
};

using Handler = Error*(CallFrame*);

struct ErrorCreateArgs {
  Header header{sizeof(*this)};
  const char* message;
  Code errc;
};

/// Those of reading an error's message, and of destroying an error.
struct ErrorArgs {
  Header header{sizeof(*this)};
  Error* error;
  const char* message;
  /// Version 0.4 writes the code too.
  Code errc;
};

struct RegisterArgs {
  Header header{sizeof(*this)};
  ByteSpan name;
  ByteSpan platform;
  Handler* instantiate;
  Handler* prepare;
  Handler* initialize;
  Handler* execute;
  /// The traits, and the stages that later versions have put before them. All stay zero.
  void* rest[4];  // NOLINT(modernize-avoid-c-arrays)
};

struct StreamArgs {
  Header header{sizeof(*this)};
  Context* ctx;
  void* stream;
};

struct DeviceOrdinalArgs {
  Header header{sizeof(*this)};
  Context* ctx;
  int32_t device_ordinal;
};

/// Those of creating a future, and of completing it with or without an error.
struct FutureArgs {
  Header header{sizeof(*this)};
  Future* future;
  Error* error;
};

struct Api {
  Header header;
  Version api_version;
  const void* internal_api;
  Error* (*error_create)(ErrorCreateArgs*);
  void (*error_get_message)(ErrorArgs*);
  void (*error_destroy)(ErrorArgs*);
  Error* (*handler_register)(RegisterArgs*);
  Error* (*stream_get)(StreamArgs*);
  void* unused[8];  // NOLINT(modernize-avoid-c-arrays)
  Error* (*future_create)(FutureArgs*);
  Error* (*future_set_available)(FutureArgs*);
  Error* (*future_set_error)(FutureArgs*);
  /// The oldest supported versions end before these two.
  void* run_id_get;
  Error* (*device_ordinal_get)(DeviceOrdinalArgs*);
};

struct CallFrame {
  Header header;
  const Api* api;
  Context* ctx;
  int stage;
  Buffers args;
  Buffers rets;
  Attributes attrs;
  /// A handler that sets it may return at once. XLA keeps the buffers until the future is complete.
  Future* future;
};

}  // namespace hvd::python::xla
