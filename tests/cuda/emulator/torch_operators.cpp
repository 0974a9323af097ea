// Replaces torch's CUDA kernels, which no host can run, with its CPU kernels on the emulated GPU's memory.
//
// An operator waits until the current stream has reached it, and then computes on the calling thread. That
// keeps the stream's order, and the trace does not count it as a wait. Plain copies are queued as on a GPU.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <map>
#include <set>

#include "tests/cuda/emulator/device.h"

namespace hvd::emulator {
namespace {

using Names = std::set<std::string>;

/// These launch no kernel, so torch's own code serves. So it does for views.
const Names unchanged_operators = {"_efficientzerotensor",
                                   "_local_scalar_dense",
                                   "empty",
                                   "empty_strided",
                                   "is_set_to",
                                   "record_stream",
                                   "resize_",
                                   "set_"};
/// These have no entry for CUDA, but call a kernel themselves.
const Names composite_operators = {"copy_"};
/// The kernels of sparse tensors. The other operators on them work on their indices and values.
const Names sparse_operators = {"_coalesce", "add", "add_", "mul", "mul_", "sparse_mask"};
/// On a GPU, these make the host wait for their result or its size.
const Names waiting_operators = {"_coalesce", "_to_sparse",    "_unique2", "bincount",
                                 "equal",     "masked_select", "nonzero",  "unique_consecutive"};
/// These take CPU tensors beside CUDA tensors. Elsewhere only a scalar may be on the CPU.
const Names mixing_operators = {"_foreach_copy_", "_index_put_impl_", "copy_", "index"};

void wait_for_stream(c10::Device device) {
  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, device.index());
  cuCtxPushCurrent(context);
  stream_of(c10::cuda::getCurrentCUDAStream(device.index()).stream()).synchronize();
  cuCtxPopCurrent(&context);
}

/// A CPU tensor on the memory of a CUDA tensor.
at::Tensor on_host(const at::Tensor& tensor) {
  const size_t size = tensor.storage().nbytes();
  void* const memory = size == 0 ? nullptr : resolve(tensor.storage().data(), size);
  c10::Storage storage(c10::Storage::use_byte_size_t(), size, c10::DataPtr(memory, at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

/// The arguments and results of one call, on their way to the CPU kernel and back.
class HostCall {
 public:
  explicit HostCall(std::string name) : name_(std::move(name)) {}

  c10::IValue argument(const c10::IValue& value, bool is_written) {
    if (value.isDevice() && value.toDevice().is_cuda()) return c10::Device(at::kCPU);
    return each_tensor(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_cuda()) {
        TORCH_CHECK(mixing_operators.contains(name_) || (tensor.dim() == 0 && !is_written),
                    "Expected all tensors to be on the same device, but ", name_, " got ", device_,
                    " and cpu");
        return tensor;
      }
      TORCH_CHECK(tensor.device() == device_ || mixing_operators.contains(name_),
                  "Expected all tensors to be on the same device, but ", name_, " got two GPUs");
      at::Tensor& alias = aliases_[tensor.unsafeGetTensorImpl()];
      if (!alias.defined()) alias = tensor.is_sparse() ? tensor.cpu() : on_host(tensor);
      if (is_written) written_.emplace_back(tensor, alias);
      return alias;
    });
  }

  /// The kernel may have resized an output, and a sparse one is a copy.
  void write_back() {
    for (const auto& [tensor, alias] : written_) {
      if (tensor.is_sparse()) {
        tensor.copy_(alias.to(device_));
      } else if (tensor.sizes() != alias.sizes()) {
        on_host(tensor.resize_(alias.sizes())).copy_(alias.clone());
      }
      if (name_.starts_with("_foreach_") && !tensor.is_inference())
        tensor.unsafeGetTensorImpl()->bump_version();
    }
  }

  c10::IValue result(const c10::IValue& value, bool is_an_argument) {
    return each_tensor(value, [&](const at::Tensor& tensor) {
      for (const auto& [original, alias] : written_) {
        if (alias.is_same(tensor)) return original;
      }
      if (is_an_argument) return tensor;
      if (tensor.is_sparse()) return tensor.to(device_);
      at::Tensor moved = at::empty_like(tensor, tensor.options().device(device_));
      on_host(moved).copy_(tensor);
      return moved;
    });
  }

  /// The GPU of the first CUDA tensor, and else the current one.
  c10::Device find_device(c10::ArrayRef<c10::IValue> arguments) {
    for (const c10::IValue& value : arguments) {
      each_tensor(value, [&](const at::Tensor& tensor) {
        if (tensor.is_cuda() && !device_.has_index()) device_ = tensor.device();
        return tensor;
      });
    }
    if (!device_.has_index()) device_.set_index(c10::cuda::current_device());
    return device_;
  }

 private:
  template <class Change>
  static c10::IValue each_tensor(const c10::IValue& value, Change change) {
    if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) changed.push_back(each_tensor(element, change));
    return changed;
  }

  std::string name_;
  c10::Device device_{at::kCUDA};
  std::map<c10::TensorImpl*, at::Tensor> aliases_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
};

/// A CPU generator whose numbers follow from the state of the GPU's, which it advances.
at::Generator host_generator(const c10::IValue& given, c10::Device device) {
  at::Generator generator =
      given.isNone() ? at::globalContext().defaultGenerator(device) : given.toGenerator();
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return at::detail::createCPUGenerator(generator.current_seed() * 1'000'003 + offset);
}

bool is_plain_copy(const at::Tensor& to, const at::Tensor& from) {
  return to.dtype() == from.dtype() && to.sizes() == from.sizes() && to.is_contiguous() &&
         from.is_contiguous() && to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
}

std::string short_name(const c10::OperatorName& name) { return name.name.substr(name.name.rfind(':') + 1); }

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = short_name(op.operator_name());
  const size_t count = schema.arguments().size();
  const size_t first = stack->size() - count;
  c10::IValue* const arguments = stack->data() + first;
  HostCall call(name);
  const c10::Device device = call.find_device(torch::jit::last(*stack, count));
  trace(device.index(), schema.name());

  bool waits = waiting_operators.contains(name);
  if (name == "copy_") {
    at::Tensor to = arguments[0].toTensor();
    const at::Tensor from = arguments[1].toTensor();
    if (is_plain_copy(to, from) || to.is_meta() || from.is_meta()) {
      at::native::copy_(to, from, arguments[2].toBool());
      return torch::jit::drop(*stack, 2);
    }
    waits = to.is_cuda() != from.is_cuda() && !arguments[2].toBool();
  }
  if (waits) trace(device.index(), "cuStreamSynchronize");

  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  wait_for_stream(device);
  bool is_sparse = false;
  for (size_t i = 0; i < count; ++i) {
    const c10::Argument& declared = schema.arguments()[i];
    is_sparse |=
        arguments[i].isTensor() && arguments[i].toTensor().defined() && arguments[i].toTensor().is_sparse();
    arguments[i] =
        declared.name() == "generator"
            ? host_generator(arguments[i], device)
            : call.argument(arguments[i], declared.alias_info() && declared.alias_info()->isWrite());
  }
  op.redispatchBoxed(c10::DispatchKeySet(is_sparse ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU),
                     stack);
  call.write_back();
  for (size_t i = 0; i < schema.returns().size(); ++i)
    (*stack)[first + i] = call.result((*stack)[first + i], schema.returns()[i].alias_info() != nullptr);
}

/// The CPU's kernel would draw from the CPU's generator.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double chance,
                                           std::optional<bool> train) {
  const double kept = train.value_or(true) ? 1 - chance : 1;
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  return {input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask};
}

bool is_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias != nullptr && !alias->isWrite();
}

class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

bool replace_kernels() {
  Silence silence;  // torch warns that its kernels are replaced.
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  auto* const library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const c10::OperatorName& full_name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(full_name);
    const std::string name = short_name(full_name);
    if (!op || !full_name.name.starts_with("aten::") || unchanged_operators.contains(name) ||
        is_view(op->schema()))
      continue;
    const auto replace = [&](c10::DispatchKey key) {
      library->impl(c10::toString(full_name).c_str(),
                    torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&run_on_host>()));
    };
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) ||
        (composite_operators.contains(name) && full_name.overload_name.empty()))
      replace(c10::DispatchKey::CUDA);
    if (op->hasKernelForDispatchKey(c10::DispatchKey::SparseCUDA) && sparse_operators.contains(name))
      replace(c10::DispatchKey::SparseCUDA);
  }
  library->impl("native_dropout", torch::dispatch(c10::DispatchKey::CUDA, &dropout));

  // These choose operators that have no CPU kernel.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);
  return true;
}

const bool are_replaced = replace_kernels();

}  // namespace
}  // namespace hvd::emulator
