// The replica check for steps that run no Python. In each step the members take the maximum of a few numbers:
// checksums when the check is due, and otherwise the lowest value. So members that count their steps
// differently, as after a join(), cannot wait for each other in vain.

#include <pybind11/stl.h>

#include <limits>
#include <map>
#include <tuple>

#include "bindings/python/native/buffers.h"
#include "bindings/python/native/capsules.h"
#include "bindings/python/native/graph/calls.h"
#include "core/training/replica_check.h"
#include "ops/cpu/checksum.h"

namespace hvd::python::graph {
namespace {

constexpr int64_t kNotDue = std::numeric_limits<int64_t>::min();
/// A checksum travels with its rank in the lowest bits, so that the maximum names a rank that has it.
constexpr int64_t kRankBits = (int64_t{1} << 20) - 1;
constexpr int64_t kChecksumBits = std::numeric_limits<int64_t>::max() & ~kRankBits;

/// What a rank remembers about one model from step to step.
struct History {
  core::Backoff backoff;
  int64_t steps = 0;
  uint64_t joins = 0;
  bool has_warned = false;
};

/// One name is never pending twice, so the entries need no lock of their own.
std::shared_ptr<History> history_of(const std::shared_ptr<core::Runtime>& runtime, const Weights& weights) {
  struct Histories {
    std::mutex mutex;
    std::weak_ptr<core::Runtime> runtime;
    std::map<std::tuple<int, std::string, std::string>, std::shared_ptr<History>> entries;
  };
  static auto* const kAll = new Histories;
  const std::scoped_lock lock(kAll->mutex);
  if (std::exchange(kAll->runtime, runtime).lock() != runtime) kAll->entries.clear();
  std::shared_ptr<History>& history = kAll->entries[{weights.set, weights.name, weights.model}];
  if (!history) history = std::make_shared<History>();
  return history;
}

uint64_t checksum_of(const ops::Tensor& tensor, core::Streams& streams, std::optional<core::Stream> stream) {
  if (tensor.device == core::Device::kCpu) return ops::cpu::checksum(tensor);
  streams.prefer_gpu(tensor.gpu);
  const ops::cuda::Gpu& gpu = *streams.gpu();
  streams.follow(stream ? *stream : streams.current(), gpu.stream());
  const ops::OwnedTensor copy(tensor.dtype, tensor.shape);
  gpu.download({tensor.data, tensor.size_bytes()}, copy.view.data);
  return ops::cpu::checksum(copy.view);
}

/// One step's comparison.
class Comparison {
 public:
  /// Null if there is nothing to compare.
  static std::shared_ptr<Comparison> of(const Weights& weights) {
    std::shared_ptr<core::Runtime> owner = runtime();
    const bool is_off = owner->options().replica_check == core::ReplicaCheck::kOff;
    if (is_off || owner->placement().size == 1 || weights.tensors.empty()) return nullptr;
    return std::make_shared<Comparison>(std::move(owner), weights);
  }

  Comparison(std::shared_ptr<core::Runtime> runtime, const Weights& weights)
      : runtime_(std::move(runtime)),
        history_(history_of(runtime_, weights)),
        name_(weights.name),
        set_(weights.set),
        extremes_(2 * weights.tensors.size(), kNotDue) {
    const uint64_t joins = runtime_->join_count();
    if (std::exchange(history_->joins, joins) != joins) history_->backoff = {};
    if (++history_->steps == 1 || !history_->backoff.is_due() || history_->has_warned) return;
    labels_ = weights.labels;
    labels_.resize(weights.tensors.size());
    const int rank = runtime_->placement().rank;
    for (size_t i = 0; i < weights.tensors.size(); ++i) {
      const auto sum =
          static_cast<int64_t>(checksum_of(weights.tensors[i], runtime_->streams(), weights.stream));
      // The maximum of the complements gives the lowest checksum.
      extremes_[2 * i] = (sum & kChecksumBits) | rank;
      extremes_[2 * i + 1] = (~sum & kChecksumBits) | rank;
    }
  }

  core::Collective exchange() {
    const ops::Tensor values{.data = reinterpret_cast<std::byte*>(extremes_.data()),
                             .dtype = core::DType::kInt64,
                             .shape = {std::ssize(extremes_)}};
    return {.inputs = {values}, .name = cat(name_, ".replicas"), .set = set_, .op = core::ReduceOp::kMax};
  }

  /// Call it when the exchange has succeeded.
  void judge() {
    std::vector<size_t> differing;
    const bool was_due = extremes_[0] != kNotDue;
    for (size_t i = 0; was_due && 2 * i < extremes_.size(); ++i) {
      if (((extremes_[2 * i] ^ ~extremes_[2 * i + 1]) & kChecksumBits) != 0) differing.push_back(i);
    }
    // After an error the check stays due, so a step cannot get past it by being tried again.
    if (!differing.empty()) report(differing);
    // All start a gap when any was due, which brings their counts together.
    if (was_due) history_->backoff.start_gap();
    history_->backoff.count_step();
  }

 private:
  void report(const std::vector<size_t>& differing) {
    const size_t first = differing[0];
    const auto [low, high] =
        std::minmax({extremes_[2 * first] & kRankBits, extremes_[2 * first + 1] & kRankBits});
    const bool has_label = first < labels_.size() && !labels_[first].empty();
    const std::string text = cat(
        "the ranks' weights differ before step ", history_->steps, ", in ",
        has_label ? cat("'", labels_[first], "'") : cat("weight ", first),
        differing.size() > 1 ? cat(" and ", differing.size() - 1, " more") : "", ", between rank ", low,
        " and rank ", high,
        ". Broadcast the model and the optimizer's state after building them, after loading a checkpoint and "
        "after join(), and give every rank the same learning rate. If they are meant to differ, set "
        "HVDCPP_CHECK_REPLICAS=off.");
    const core::Options& options = runtime_->options();
    if (options.replica_check == core::ReplicaCheck::kError) fail(core::ErrorCode::kMismatch, text);
    if (!std::exchange(history_->has_warned, true) && low == runtime_->placement().rank) options.warn(text);
  }

  const std::shared_ptr<core::Runtime> runtime_;
  const std::shared_ptr<History> history_;
  const std::string name_;
  const int set_;
  std::vector<int64_t> extremes_;
  std::vector<std::string> labels_;
};

/// For a step that runs in Python. `memories` are DLPack capsules or buffers.
void compare_from_python(std::string name, const py::sequence& memories, std::vector<std::string> labels,
                         int set) {
  Weights weights{.name = std::move(name), .set = set, .labels = std::move(labels)};
  std::vector<py::object> held;
  for (const py::handle memory : memories) {
    if (PyCapsule_CheckExact(memory.ptr())) {
      weights.tensors.push_back(view_capsule(held.emplace_back(py::reinterpret_borrow<py::object>(memory))));
      continue;
    }
    const py::object& buffer = held.emplace_back(py::memoryview(py::reinterpret_borrow<py::object>(memory)));
    std::optional<ops::Tensor> view = view_buffer(*PyMemoryView_GET_BUFFER(buffer.ptr()));
    if (!view) throw py::type_error("compare_weights takes aligned buffers in this machine's byte order");
    weights.tensors.push_back(std::move(*view));
  }
  const py::gil_scoped_release no_gil;
  run_comparison(weights);
}

}  // namespace

void start_comparison(const Weights& weights, Done done) noexcept {
  std::shared_ptr<Comparison> comparison;
  const std::optional<core::Error> error = error_of([&] { comparison = Comparison::of(weights); });
  if (!comparison) return done(nullptr, error ? &*error : nullptr);
  start(comparison->exchange(),
        [comparison, done = std::move(done)](core::Operation* operation, const core::Error* failure) {
          if (failure != nullptr) return done(operation, failure);
          const std::optional<core::Error> difference = error_of([&] { comparison->judge(); });
          done(operation, difference ? &*difference : nullptr);
        });
}

void run_comparison(const Weights& weights) {
  const std::shared_ptr<Comparison> comparison = Comparison::of(weights);
  if (!comparison) return;
  run(comparison->exchange());
  comparison->judge();
}

void bind_comparison(py::module_& module) { module.def("compare_weights", &compare_from_python); }

}  // namespace hvd::python::graph
