#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <memory>
#include <string>

#include "ops/base/error.h"

/// The part of TensorFlow's C API that the kernels use, declared here so that the build needs no TensorFlow.
namespace hvd::python::graph::tensorflow {

struct Status;
struct Tensor;
struct OpBuilder;
struct ShapeContext;
struct ShapeHandle;
struct KernelBuilder;
struct Construction;
struct Context;
struct DoneCallback;

struct StringView {
  const char* data;
  size_t size;
};

/// TF_Code.
enum class Code : int { kOk = 0, kUnknown = 2, kInvalidArgument = 3, kFailedPrecondition = 9 };

class Api {
  // It comes first, since the functions below are looked up in it.
  void* library_;

  template <class Signature>
  Signature* find(const char* name) const {
    if (void* symbol = dlsym(library_, name)) return reinterpret_cast<Signature*>(symbol);
    fail(ops::ErrorCode::kUnsupported, "this build of TensorFlow lacks ", name,
         ". Install an official one with: pip install tensorflow");
  }

 public:
  /// `path` is that of libtensorflow_framework, which must be loaded already.
  explicit Api(const std::string& path) : library_(open(path)) {}

#define HVD_TF(name, symbol, ...) std::add_pointer_t<__VA_ARGS__> name = find<__VA_ARGS__>("TF_" #symbol)
  HVD_TF(new_status, NewStatus, Status*());
  HVD_TF(delete_status, DeleteStatus, void(Status*));
  HVD_TF(set_status, SetStatus, void(Status*, Code, const char*));
  HVD_TF(code_of, GetCode, Code(const Status*));
  HVD_TF(message_of, Message, const char*(const Status*));

  HVD_TF(new_tensor, NewTensor,
         Tensor*(int, const int64_t*, int, void*, size_t, void (*)(void*, size_t, void*), void*));
  HVD_TF(delete_tensor, DeleteTensor, void(Tensor*));
  HVD_TF(type_of, TensorType, int(const Tensor*));
  HVD_TF(dimensions_of, NumDims, int(const Tensor*));
  HVD_TF(dimension, Dim, int64_t(const Tensor*, int));
  HVD_TF(data_of, TensorData, void*(const Tensor*));

  HVD_TF(new_op, NewOpDefinitionBuilder, OpBuilder*(const char*));
  HVD_TF(add_attribute, OpDefinitionBuilderAddAttr, void(OpBuilder*, const char*));
  HVD_TF(add_input, OpDefinitionBuilderAddInput, void(OpBuilder*, const char*));
  HVD_TF(add_output, OpDefinitionBuilderAddOutput, void(OpBuilder*, const char*));
  HVD_TF(set_stateful, OpDefinitionBuilderSetIsStateful, void(OpBuilder*, bool));
  HVD_TF(set_shape_function, OpDefinitionBuilderSetShapeInferenceFunction,
         void(OpBuilder*, void (*)(ShapeContext*, Status*)));
  HVD_TF(register_op, RegisterOpDefinition, void(OpBuilder*, Status*));

  HVD_TF(new_shape, NewShapeHandle, ShapeHandle*());
  HVD_TF(delete_shape, DeleteShapeHandle, void(ShapeHandle*));
  HVD_TF(input_shape_count, ShapeInferenceContextNumInputs, int64_t(ShapeContext*));
  HVD_TF(get_input_shape, ShapeInferenceContextGetInput, void(ShapeContext*, int, ShapeHandle*, Status*));
  HVD_TF(set_output_shape, ShapeInferenceContextSetOutput, void(ShapeContext*, int, ShapeHandle*, Status*));
  HVD_TF(scalar_shape, ShapeInferenceContextScalar, ShapeHandle*(ShapeContext*));
  HVD_TF(vector_shape, ShapeInferenceContextVectorFromSize, ShapeHandle*(ShapeContext*, size_t));
  HVD_TF(rank_of, ShapeInferenceContextRank, int64_t(ShapeContext*, ShapeHandle*));
  HVD_TF(subshape, ShapeInferenceContextSubshape,
         void(ShapeContext*, ShapeHandle*, int64_t, int64_t, ShapeHandle*, Status*));
  HVD_TF(concatenate_shapes, ShapeInferenceContextConcatenateShapes,
         void(ShapeContext*, ShapeHandle*, ShapeHandle*, ShapeHandle*, Status*));

  HVD_TF(new_kernel, NewAsyncKernelBuilder,
         KernelBuilder*(const char*, const char*, void* (*)(Construction*),
                        void (*)(void*, Context*, DoneCallback*), void (*)(void*)));
  HVD_TF(set_host_memory, KernelBuilder_HostMemory, void(KernelBuilder*, const char*));
  HVD_TF(register_kernel, RegisterKernelBuilder, void(const char*, KernelBuilder*, Status*));

  HVD_TF(node_name, OpKernelConstruction_GetName, StringView(Construction*));
  HVD_TF(get_int, OpKernelConstruction_GetAttrInt64, void(Construction*, const char*, int64_t*, Status*));
  HVD_TF(get_size, OpKernelConstruction_GetAttrSize,
         void(Construction*, const char*, int32_t*, int32_t*, Status*));
  HVD_TF(get_string, OpKernelConstruction_GetAttrString,
         void(Construction*, const char*, char*, size_t, Status*));
  HVD_TF(fail_construction, OpKernelConstruction_Failure, void(Construction*, Status*));

  HVD_TF(input_count, NumInputs, int(Context*));
  HVD_TF(get_input, GetInput, void(Context*, int, Tensor**, Status*));
  HVD_TF(set_output, SetOutput, void(Context*, int, const Tensor*, Status*));
  HVD_TF(allocate_output, AllocateOutput, Tensor*(Context*, int, int, const int64_t*, int, size_t, Status*));
  HVD_TF(forward_or_allocate, ForwardInputOrAllocateOutput,
         Tensor*(Context*, const int*, int, int, const int64_t*, int, int*, Status*));
  HVD_TF(frame_id, GetFrameId, uint64_t(Context*));
  HVD_TF(iteration, GetIterId, int64_t(Context*));
  HVD_TF(fail_step, OpKernelContext_Failure, void(Context*, Status*));
  HVD_TF(run_done, RunAsyncOpKernelDoneCallback, void(DoneCallback*));
#undef HVD_TF

 private:
  static void* open(const std::string& path) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD)) return library;
    fail(ops::ErrorCode::kUnsupported, "this build of TensorFlow has not loaded ", path,
         ". Install an official one with: pip install tensorflow");
  }
};

/// Valid once `register_tensorflow_ops` has begun.
const Api& api();

using OwnedStatus = std::unique_ptr<Status, void (*)(Status*)>;
inline OwnedStatus make_status() { return {api().new_status(), api().delete_status}; }

inline void check(const Status* status) {
  if (api().code_of(status) != Code::kOk) fail(ops::ErrorCode::kSystem, api().message_of(status));
}

}  // namespace hvd::python::graph::tensorflow
