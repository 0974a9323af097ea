#include "bindings/python/native/graph/xla_call.h"

#include <span>

namespace hvd::python::xla {
namespace {

ops::DType dtype_of(DataType dtype) {
  switch (dtype) {
    case DataType::kBool: return ops::DType::kBool;
    case DataType::kInt8: return ops::DType::kInt8;
    case DataType::kInt16: return ops::DType::kInt16;
    case DataType::kInt32: return ops::DType::kInt32;
    case DataType::kInt64: return ops::DType::kInt64;
    case DataType::kUInt8: return ops::DType::kUInt8;
    case DataType::kUInt16: return ops::DType::kUInt16;
    case DataType::kUInt32: return ops::DType::kUInt32;
    case DataType::kUInt64: return ops::DType::kUInt64;
    case DataType::kFloat16: return ops::DType::kFloat16;
    case DataType::kBFloat16: return ops::DType::kBFloat16;
    case DataType::kFloat32: return ops::DType::kFloat32;
    case DataType::kFloat64: return ops::DType::kFloat64;
    case DataType::kComplex64: return ops::DType::kComplex64;
    case DataType::kComplex128: return ops::DType::kComplex128;
    default:
      fail(core::ErrorCode::kInvalidArgument, "hvdcpp cannot send XLA's element type ",
           static_cast<int>(dtype), ". Cast it to bool, an integer, or a float of 16 bits or more.");
  }
}

[[noreturn]] void refuse_attribute(std::string_view name) {
  fail(core::ErrorCode::kInvalidArgument, "the attribute '", name, "' of hvdcpp's custom call is missing or ",
       "malformed. Trace the function again with this version of hvdcpp.");
}

/// A compiled program can outlive a process set, whose number may then go to another.
void check_members(const core::Collective& collective, const std::vector<int64_t>& compiled_for) {
  const ops::RankSet members = graph::runtime()->members(collective.set);
  if (std::ranges::equal(members.to_vector(), compiled_for)) return;
  collective.refuse(core::ErrorCode::kInvalidArgument, "it was compiled for the ranks ",
                    bracketed(compiled_for), ", but its process set now has ", members.to_string(),
                    ". Trace the function again.");
}

/// A program may have been compiled by another process, or before `init` gave this one another rank.
void check_rank(const core::Collective& collective, int64_t compiled_for) {
  const int rank = graph::runtime()->placement().rank;
  if (rank == compiled_for) return;
  collective.refuse(core::ErrorCode::kInvalidArgument, "it was compiled for rank ", compiled_for,
                    ", but this process is rank ", rank, ". Trace the function again.");
}

/// Version 0.1 gained this function late, and did not always count it in the size of its table.
bool knows_device_ordinal(const Api& api) {
  return api.header.struct_size >= sizeof(Api) || api.api_version.minor_version > 1;
}

}  // namespace

void check(const Api& api, Error* error) {
  if (error == nullptr) return;
  ErrorArgs arguments{.error = error};
  api.error_get_message(&arguments);
  const std::string message = arguments.message;
  api.error_destroy(&arguments);
  fail(core::ErrorCode::kSystem, "XLA has refused a call of hvdcpp's: ", message);
}

Call::Call(const CallFrame& frame, ops::Device device) : frame_(frame), device_(device) {
  if (device == ops::Device::kCpu) return;
  const Api& api = *frame.api;
  if (!knows_device_ordinal(api)) {
    fail(core::ErrorCode::kUnsupported,
         "this version of XLA does not say which GPU it computes on. Upgrade JAX or TensorFlow.");
  }
  DeviceOrdinalArgs ordinal{.ctx = frame.ctx};
  check(api, api.device_ordinal_get(&ordinal));
  gpu_ = ordinal.device_ordinal;
  StreamArgs stream{.ctx = frame.ctx};
  check(api, api.stream_get(&stream));
  stream_ = static_cast<core::Stream>(stream.stream);
}

std::vector<core::Collective> Call::collectives() const {
  if (find("kind", AttributeType::kScalar) == nullptr) refuse_attribute("kind");
  core::Collective whole{
      .kind = choice("kind", core::Kind::kAllreduce, core::Kind::kReducescatter),
      .inputs = tensors(frame_.args),
      .outputs = tensors(frame_.rets),
      .name = text("name"),
      .set = static_cast<int>(integer("process_set", core::kGlobalSet)),
      .op = choice("op", core::ReduceOp::kSum, core::ReduceOp::kBitXor),
      .prescale = scalar("prescale", DataType::kFloat64, 1.0),
      .postscale = scalar("postscale", DataType::kFloat64, 1.0),
      .root = static_cast<int>(integer("root", 0)),
      .splits = integers("splits"),
      .compression = choice("compression", ops::Compression::kNone, ops::Compression::kInt8)};
  whole.stream = stream_;
  const size_t count = whole.inputs.size();
  if (whole.outputs.size() != count)
    whole.refuse(core::ErrorCode::kInvalidArgument, "each operand needs a result.");
  if (const auto members = integers("members")) check_members(whole, *members);
  if (const int64_t rank = integer("rank", -1); rank >= 0) check_rank(whole, rank);
  const std::vector<std::string> terms = lines("terms");
  for (size_t i = 0; i + 1 < terms.size(); i += 2) whole.terms.push_back({terms[i], terms[i + 1]});

  std::vector<core::Collective> parts;
  if (whole.kind != core::Kind::kAlltoall || count <= 1) {
    parts.push_back(std::move(whole));
    return parts;
  }
  whole.terms.push_back({"the number of tensors", cat(count)});
  const std::vector<ops::Tensor> inputs = std::exchange(whole.inputs, {});
  const std::vector<ops::Tensor> outputs = std::exchange(whole.outputs, {});
  parts.assign(count, whole);
  for (size_t i = 0; i < count; ++i) {
    parts[i].inputs = {inputs[i]};
    parts[i].outputs = {outputs[i]};
  }
  return parts;
}

graph::Weights Call::weights() const {
  return {.name = text("name"),
          .set = static_cast<int>(integer("process_set", core::kGlobalSet)),
          .tensors = tensors(frame_.args),
          .labels = lines("labels"),
          .stream = stream_,
          .model = text("model")};
}

std::vector<ops::Tensor> Call::tensors(const Buffers& buffers) const {
  std::vector<ops::Tensor> views;
  views.reserve(buffers.size);
  const int64_t ignored = integer("ignored", 0);
  if (ignored < 0 || std::cmp_greater(ignored, buffers.size)) refuse_attribute("ignored");
  for (const Buffer* buffer : std::span(buffers.buffers, buffers.size - ignored)) {
    if (buffer->dtype == DataType::kToken) continue;
    views.push_back({.data = static_cast<std::byte*>(buffer->data),
                     .dtype = dtype_of(buffer->dtype),
                     .device = device_,
                     .gpu = gpu_,
                     .shape = ops::Shape(buffer->dims, buffer->dims + buffer->rank)});
  }
  return views;
}

const void* Call::find(std::string_view name, AttributeType type) const {
  const Attributes& all = frame_.attrs;
  for (int64_t i = 0; i < all.size; ++i) {
    if (std::string_view(all.names[i]->ptr, all.names[i]->len) != name) continue;
    if (all.types[i] != type) refuse_attribute(name);
    return all.attrs[i];
  }
  return nullptr;
}

template <class T>
T Call::scalar(std::string_view name, DataType dtype, T fallback) const {
  const auto* found = static_cast<const Scalar*>(find(name, AttributeType::kScalar));
  if (found == nullptr) return fallback;
  if (found->dtype != dtype) refuse_attribute(name);
  return *static_cast<const T*>(found->value);
}

int64_t Call::integer(std::string_view name, int64_t fallback) const {
  return scalar(name, DataType::kInt64, fallback);
}

template <class Enum>
Enum Call::choice(std::string_view name, Enum fallback, Enum last) const {
  const int64_t number = integer(name, static_cast<int64_t>(fallback));
  if (number < 0 || number > static_cast<int64_t>(last)) refuse_attribute(name);
  return static_cast<Enum>(number);
}

std::string Call::text(std::string_view name) const {
  const auto* found = static_cast<const ByteSpan*>(find(name, AttributeType::kString));
  return found == nullptr ? std::string() : std::string(found->ptr, found->len);
}

std::vector<std::string> Call::lines(std::string_view name) const { return split(text(name), '\n'); }

std::optional<std::vector<int64_t>> Call::integers(std::string_view name) const {
  const auto* found = static_cast<const Array*>(find(name, AttributeType::kArray));
  if (found == nullptr) return std::nullopt;
  if (found->dtype != DataType::kInt64) refuse_attribute(name);
  const auto* first = static_cast<const int64_t*>(found->data);
  return std::vector(first, first + found->size);
}

}  // namespace hvd::python::xla
