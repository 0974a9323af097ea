#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/graph_task.h>

#include <string>
#include <vector>

#include "hvdcpp/hvdcpp.h"

/// Shows LibTorch's tensors and streams to the runtime.
namespace hvd::detail {

using Tensors = std::vector<at::Tensor>;
using SharedSession = std::shared_ptr<Session>;

struct TorchDType {
  at::ScalarType torch;
  DType own;
  /// As Python spells it, so that ranks of both languages describe a model alike.
  const char* name;
};

inline constexpr TorchDType kTorchDTypes[] = {
    {at::kFloat, DType::kFloat32, "float32"},
    {at::kDouble, DType::kFloat64, "float64"},
    {at::kHalf, DType::kFloat16, "float16"},
    {at::kBFloat16, DType::kBFloat16, "bfloat16"},
    {at::kLong, DType::kInt64, "int64"},
    {at::kInt, DType::kInt32, "int32"},
    {at::kShort, DType::kInt16, "int16"},
    {at::kChar, DType::kInt8, "int8"},
    {at::kUInt64, DType::kUInt64, "uint64"},
    {at::kUInt32, DType::kUInt32, "uint32"},
    {at::kUInt16, DType::kUInt16, "uint16"},
    {at::kByte, DType::kUInt8, "uint8"},
    {at::kBool, DType::kBool, "bool"},
    {at::kComplexHalf, DType::kComplex32, "complex32"},
    {at::kComplexFloat, DType::kComplex64, "complex64"},
    {at::kComplexDouble, DType::kComplex128, "complex128"},
};

/// Null if the runtime has no such dtype.
inline const TorchDType* find_dtype(const at::Tensor& tensor) {
  for (const TorchDType& dtype : kTorchDTypes) {
    if (dtype.torch == tensor.scalar_type()) return &dtype;
  }
  return nullptr;
}

inline DType dtype_for(const at::Tensor& tensor, bool is_reduced) {
  if (const TorchDType* dtype = find_dtype(tensor)) return dtype->own;
  if (tensor.is_floating_point() && tensor.element_size() == 1 && !is_reduced) return DType::kUInt8;
  throw InvalidArgumentError(c10::str(tensor.scalar_type(), " cannot be ", is_reduced ? "reduced" : "sent",
                                      ". Cast it to a wider dtype."));
}

/// "float32 [2, 3]": what all ranks must have alike, as an error shows it.
inline std::string dtype_and_shape(const at::Tensor& tensor) {
  const TorchDType* dtype = find_dtype(tensor);
  return c10::str(dtype != nullptr ? dtype->name : c10::toString(tensor.scalar_type()), " ", tensor.sizes());
}

inline void check_is_plain(const at::Tensor& tensor) {
  if (!tensor.defined()) throw InvalidArgumentError("this tensor is undefined. Ask defined() first.");
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    throw InvalidArgumentError(
        "this collective takes dense tensors. Use sparse_allreduce(), or call to_dense() first.");
  }
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    throw InvalidArgumentError(
        c10::str("cannot send a tensor on ", tensor.device(), ". Move it to the CPU or to a CUDA device."));
  }
}

/// `tensor`, or a copy if it is a conjugate or negative view, whose memory does not hold its values.
inline at::Tensor resolved(const at::Tensor& tensor) {
  check_is_plain(tensor);
  return tensor.is_conj() || tensor.is_neg() ? tensor.detach().resolve_conj().resolve_neg() : tensor;
}

inline Tensors resolved(const Tensors& tensors) {
  Tensors plain;
  plain.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) plain.push_back(resolved(tensor));
  return plain;
}

/// Valid for as long as the tensor is.
inline c_abi::Tensor describe(const at::Tensor& tensor, bool is_reduced) {
  check_is_plain(tensor);
  return {tensor.data_ptr(), dtype_for(tensor, is_reduced),
          tensor.is_cuda() ? Device::cuda(tensor.get_device()) : Device::cpu(), list_of(tensor.sizes()),
          list_of(tensor.strides())};
}

inline std::vector<c_abi::Tensor> describe(const Tensors& tensors, bool is_reduced) {
  std::vector<c_abi::Tensor> views;
  views.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) views.push_back(describe(tensor, is_reduced));
  return views;
}

/// The deleter of a block from LibTorch's allocator, which is a tensor of bytes.
struct TorchBlock {
  at::Tensor bytes;
  c10::Stream stream;

  void operator()(void* /*data*/) { bytes.reset(); }
};

inline c10::Stream current_stream_on(at::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

/// A tensor that the runtime made out of `input` and its like on other ranks.
inline at::Tensor adopt(const Tensor& made, const at::Tensor& input) {
  if (const auto* block = std::get_deleter<TorchBlock>(made.owner())) {
    const c10::Stream current = current_stream_on(input.device());
    if (current != block->stream) block->bytes.record_stream(current);
    // Autograd restricts what may be done to a view.
    return at::empty({0}, input.options()).set_(block->bytes.storage(), 0, made.shape());
  }
  return at::from_blob(
      made.data(), made.shape(), [made](void* /*data*/) {}, input.options(), input.device());
}

/// Makes a CUDA stream LibTorch's current one. These calls are in its C interface, and are null without CUDA.
struct TorchStreamGuard {
  using Enter = int32_t (*)(void* stream, int32_t gpu, void** guard);
  using Leave = int32_t (*)(void* guard);

  Enter enter = reinterpret_cast<Enter>(dlsym(RTLD_DEFAULT, "aoti_torch_create_cuda_stream_guard"));
  Leave leave = reinterpret_cast<Leave>(dlsym(RTLD_DEFAULT, "aoti_torch_delete_cuda_stream_guard"));
};

inline std::shared_ptr<void> allocate_from_torch(size_t size, int gpu, CudaStream stream) {
  static const TorchStreamGuard kGuard;
  void* entered = nullptr;
  if (kGuard.enter(stream, gpu, &entered) != 0) return nullptr;
  const std::unique_ptr<void, TorchStreamGuard::Leave> guard(entered, kGuard.leave);
  const at::Device device(at::kCUDA, static_cast<at::DeviceIndex>(gpu));
  const at::Tensor bytes =
      at::empty({static_cast<int64_t>(size)}, at::TensorOptions(device).dtype(at::kByte));
  return {bytes.data_ptr(), TorchBlock{bytes, current_stream_on(device)}};
}

/// It is in LibTorch's C interface, so an application needs no CUDA headers.
inline constexpr const char* kStreamFunction = "aoti_torch_get_current_cuda_stream";

inline CudaStream current_torch_stream(int gpu) {
  using Ask = int32_t (*)(int32_t, void**);
  static const auto kAsk = reinterpret_cast<Ask>(dlsym(RTLD_DEFAULT, kStreamFunction));
  void* stream = nullptr;
  if (kAsk != nullptr && kAsk(gpu, &stream) == 0) return static_cast<CudaStream>(stream);
  throw SystemError(
      "LibTorch did not tell its current CUDA stream. Link its CUDA build, or set Options::current_stream.");
}

inline bool is_in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

/// The runtime's session, which from now on follows LibTorch's streams and threads, and uses its allocator.
inline const SharedSession& torch_session(const Runtime& runtime) {
  static const Framework kTorch{current_torch_stream, is_in_backward,
                                TorchStreamGuard().enter != nullptr ? allocate_from_torch : nullptr};
  session_of(runtime)->serve(kTorch);
  return session_of(runtime);
}

/// What must be the same on all ranks.
class Terms {
 public:
  void add(std::string subject, std::string value) {
    words_.emplace_back(std::move(subject), std::move(value));
  }

  /// Valid until the next `add`.
  std::vector<c_abi::Term> describe() const {
    std::vector<c_abi::Term> terms;
    terms.reserve(words_.size());
    for (const auto& [subject, value] : words_) terms.push_back({list_of(subject), list_of(value)});
    return terms;
  }

  /// Throws on all ranks, naming the first difference.
  void agree(const Session& session, std::string_view topic) const {
    check(c_abi::hvdcpp_agree(session.runtime(), list_of(topic), list_of(describe())));
  }

 private:
  std::vector<std::pair<std::string, std::string>> words_;
};

}  // namespace hvd::detail
