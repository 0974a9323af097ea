#include "bindings/python/native/torch_allocator.h"

#include <atomic>

#include "bindings/python/native/capsules.h"
#include "ops/cuda/allocation.h"

struct AtenTensorOpaque;
struct CUDAStreamGuardOpaque;

namespace hvd::python {
namespace {

/// The part of torch's aoti_torch/c/shim.h that is in use. Zero means success.
struct TorchShim {
  template <class... Args>
  using Call = ops::cuda::Symbol<int32_t, Args...>;

  ops::cuda::Library library{"libtorch_cuda.so"};

  Call<> cuda{library, "aoti_torch_device_type_cuda"};
  Call<> uint8{library, "aoti_torch_dtype_uint8"};
  Call<void*, int32_t, CUDAStreamGuardOpaque**> enter_stream{library, "aoti_torch_create_cuda_stream_guard"};
  Call<CUDAStreamGuardOpaque*> leave_stream{library, "aoti_torch_delete_cuda_stream_guard"};
  Call<int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, AtenTensorOpaque**> empty{
      library, "aoti_torch_empty_strided"};
  Call<AtenTensorOpaque*, void**> get_data{library, "aoti_torch_get_data_ptr"};
  Call<AtenTensorOpaque*> free{library, "aoti_torch_delete_tensor_object"};
};

/// Never freed, since a block may be dropped until the process ends.
std::atomic<const TorchShim*> torch_shim = nullptr;
PyObject* out_of_memory_error = nullptr;

/// The deleter of a block, which is a tensor of bytes.
struct TorchBlock {
  /// Null once Python has taken it.
  AtenTensorOpaque* tensor;

  void operator()(void* /*data*/) const {
    if (tensor != nullptr) torch_shim.load()->free.call(tensor);
  }
};

void use_torch_allocator(py::object error) try {
  if (torch_shim != nullptr) return;
  torch_shim = new TorchShim;
  out_of_memory_error = error.release().ptr();
} catch (const ops::Error&) {  // With a torch that lacks these calls, the runtime's own pool serves.
}

py::object take_torch_block(py::handle capsule) {
  const std::shared_ptr<ops::cuda::Allocation>& memory = exported_by(capsule).device_memory;
  TorchBlock* block = memory ? std::get_deleter<TorchBlock>(memory->block()) : nullptr;
  if (block == nullptr || block->tensor == nullptr) return py::none();
  return py::make_tuple(py::capsule(std::exchange(block->tensor, nullptr)),
                        reinterpret_cast<uintptr_t>(memory->stream()));
}

}  // namespace

std::optional<std::shared_ptr<void>> allocate_from_torch(size_t size, int gpu, ops::cuda::Stream stream) {
  const TorchShim* torch = torch_shim;
  CUDAStreamGuardOpaque* guard = nullptr;
  if (torch == nullptr || torch->enter_stream.call(stream, gpu, &guard) != 0) return std::nullopt;
  const auto count = static_cast<int64_t>(size);
  const int64_t stride = 1;
  AtenTensorOpaque* tensor = nullptr;
  const int32_t status =
      torch->empty.call(1, &count, &stride, torch->uint8.call(), torch->cuda.call(), gpu, &tensor);
  torch->leave_stream.call(guard);
  // The status does not say why. If it was not for lack of memory, CUDA's next call fails too.
  if (status != 0) return std::shared_ptr<void>();
  void* data = nullptr;
  torch->get_data.call(tensor, &data);
  std::shared_ptr<void> block(data, TorchBlock{tensor});
  // A caller that drives may be inside one of torch's transforms, which make tensors without memory.
  return data != nullptr ? std::optional(std::move(block)) : std::nullopt;
}

PyObject* torch_out_of_memory_error() { return out_of_memory_error; }

void bind_torch_allocator(py::module_& module) {
  module.def("use_torch_allocator", &use_torch_allocator);
  module.def("take_torch_block", &take_torch_block);
}

}  // namespace hvd::python
