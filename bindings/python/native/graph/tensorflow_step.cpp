#include "bindings/python/native/graph/tensorflow_step.h"

#include <pthread.h>

#include <algorithm>
#include <array>

#include "bindings/python/native/graph/float_mode.h"

namespace hvd::python::graph::tensorflow {
namespace {

using ops::DType;

/// Each dtype with its TF_DataType.
constexpr std::array<std::pair<DType, int>, 15> kTypeNumbers = {{{DType::kFloat32, 1},
                                                                 {DType::kFloat64, 2},
                                                                 {DType::kInt32, 3},
                                                                 {DType::kUInt8, 4},
                                                                 {DType::kInt16, 5},
                                                                 {DType::kInt8, 6},
                                                                 {DType::kComplex64, 8},
                                                                 {DType::kInt64, 9},
                                                                 {DType::kBool, 10},
                                                                 {DType::kBFloat16, 14},
                                                                 {DType::kUInt16, 17},
                                                                 {DType::kComplex128, 18},
                                                                 {DType::kFloat16, 19},
                                                                 {DType::kUInt32, 22},
                                                                 {DType::kUInt64, 23}}};

DType dtype_numbered(int number) {
  const auto* found = std::ranges::find(kTypeNumbers, number, &std::pair<DType, int>::second);
  if (found != kTypeNumbers.end()) return found->first;
  fail(ops::ErrorCode::kInvalidArgument, "hvdcpp cannot send a tensor of TensorFlow's DataType ", number,
       ". Cast it to bool, an integer, a float of 16 bits or more, or a complex number.");
}

int number_of(DType dtype) {
  return std::ranges::find(kTypeNumbers, dtype, &std::pair<DType, int>::first)->second;
}

using TensorHandle = std::unique_ptr<Tensor, void (*)(Tensor*)>;
TensorHandle own_tensor(Tensor* tensor) { return {tensor, api().delete_tensor}; }

std::byte* memory_of(const TensorHandle& tensor) {
  return static_cast<std::byte*>(api().data_of(tensor.get()));
}

bool is_on_own_stack(const void* address) {
  thread_local const auto kStack = [] {
    void* lowest = nullptr;
    size_t size = 0;
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstack(&attributes, &lowest, &size);
      pthread_attr_destroy(&attributes);
    }
    return std::pair(reinterpret_cast<uintptr_t>(lowest), size);
  }();
  return reinterpret_cast<uintptr_t>(address) - kStack.first < kStack.second;
}

/// Up to TensorFlow 2.21, `done` points to a std::function on the caller's stack, which is gone when the
/// kernel returns. So that one is moved out, which relies on both sides using libstdc++.
std::function<void()> keep_callback(DoneCallback* done) {
  if (is_on_own_stack(done)) return std::move(*reinterpret_cast<std::function<void()>*>(done));
  return [done] { api().run_done(done); };
}

/// The codes of Horovod's errors, which scripts catch.
Code code_for(const std::exception& failure) {
  const auto* error = dynamic_cast<const ops::Error*>(&failure);
  if (error == nullptr) return Code::kUnknown;
  switch (error->code()) {
    case ops::ErrorCode::kInvalidArgument: return Code::kInvalidArgument;
    case ops::ErrorCode::kMismatch:
    case ops::ErrorCode::kUnsupported: return Code::kFailedPrecondition;
    default: return Code::kUnknown;
  }
}

}  // namespace

Step::Step(Context* context, DoneCallback* done) : context_(context), done_(keep_callback(done)) {
  std::fegetenv(&float_mode_);
}

ops::Tensor Step::input(int index) const {
  const OwnedStatus status = make_status();
  Tensor* found = nullptr;
  api().get_input(context_, index, &found, status.get());
  check(status.get());
  // The handle goes at once, since TensorFlow forwards only an input to which nothing else refers.
  const TensorHandle tensor = own_tensor(found);
  ops::Tensor view{.data = memory_of(tensor), .dtype = dtype_numbered(api().type_of(found))};
  for (int i = 0; i < api().dimensions_of(found); ++i) view.shape.push_back(api().dimension(found, i));
  return view;
}

std::vector<ops::Tensor> Step::inputs() const {
  std::vector<ops::Tensor> views(static_cast<size_t>(api().input_count(context_)));
  for (size_t i = 0; i < views.size(); ++i) views[i] = input(static_cast<int>(i));
  return views;
}

ops::Tensor Step::output_like(const ops::Tensor& input, int index) const {
  const OwnedStatus status = make_status();
  int forwarded = -1;
  const TensorHandle tensor =
      own_tensor(api().forward_or_allocate(context_, &index, 1, index, input.shape.data(),
                                           static_cast<int>(input.shape.size()), &forwarded, status.get()));
  check(status.get());
  return {.data = memory_of(tensor), .dtype = input.dtype, .shape = input.shape};
}

void Step::adopt(int index, ops::OwnedTensor&& result) const {
  const ops::Tensor view = result.view;
  const auto release = [](void* /*data*/, size_t /*size*/, void* owner) {
    delete static_cast<ops::OwnedTensor*>(owner);
  };
  const TensorHandle tensor = own_tensor(
      api().new_tensor(number_of(view.dtype), view.shape.data(), static_cast<int>(view.shape.size()),
                       view.data, view.size_bytes(), release, new ops::OwnedTensor(std::move(result))));
  const OwnedStatus status = make_status();
  api().set_output(context_, index, tensor.get(), status.get());
  check(status.get());
}

void Step::set_integers(int index, const ops::Shape& shape, std::span<const int64_t> values) const {
  const OwnedStatus status = make_status();
  const TensorHandle tensor = own_tensor(
      api().allocate_output(context_, index, number_of(DType::kInt32), shape.data(),
                            static_cast<int>(shape.size()), values.size() * sizeof(int32_t), status.get()));
  check(status.get());
  std::ranges::transform(values, reinterpret_cast<int32_t*>(memory_of(tensor)),
                         [](int64_t value) { return static_cast<int32_t>(value); });
}

void Step::finish(const std::exception* error) const noexcept {
  if (error != nullptr) {
    const OwnedStatus status = make_status();
    api().set_status(status.get(), code_for(*error), error->what());
    api().fail_step(context_, status.get());
  }
  const FloatMode mode(&float_mode_);
  done_();
}

}  // namespace hvd::python::graph::tensorflow
