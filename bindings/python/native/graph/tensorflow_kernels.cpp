#include "bindings/python/native/graph/tensorflow_kernels.h"

#include <array>
#include <atomic>
#include <bit>

#include "bindings/python/native/graph/calls.h"
#include "bindings/python/native/graph/float_mode.h"
#include "bindings/python/native/graph/tensorflow_step.h"

namespace hvd::python::graph::tensorflow {
namespace {

/// Where a request's name comes from. hvdcpp/tensorflow/_call.py has the same numbers.
enum class Naming : uint8_t {
  kEager,    ///< The `label` attribute, which may be empty. The call blocks, so order is enough.
  kNode,     ///< The node's name, which includes the calls of functions that lead to it.
  kNodeEnd,  ///< The same without its scopes.
};

class NodeAttributes {
 public:
  explicit NodeAttributes(Construction* construction) : construction_(construction) {}

  template <class T = int>
  T number(const char* name) const {
    int64_t value = 0;
    api().get_int(construction_, name, &value, status_.get());
    check(status_.get());
    return static_cast<T>(value);
  }

  /// TensorFlow's own float attributes have only 32 bits.
  double real(const char* name) const { return std::bit_cast<double>(number<int64_t>(name)); }

  std::string text(const char* name) const {
    int32_t count = 0;
    int32_t size = 0;
    api().get_size(construction_, name, &count, &size, status_.get());
    check(status_.get());
    std::string value(static_cast<size_t>(size), '\0');
    api().get_string(construction_, name, value.data(), value.size(), status_.get());
    check(status_.get());
    return value;
  }

  std::string node_name() const {
    const StringView name = api().node_name(construction_);
    return {name.data, name.size};
  }

 private:
  Construction* construction_;
  OwnedStatus status_ = make_status();
};

/// The name by which a node's request meets those of the other ranks.
class RequestName {
 public:
  explicit RequestName(const NodeAttributes& attributes) : naming_(attributes.number<Naming>("naming")) {
    if (naming_ == Naming::kEager) {
      name_ = attributes.text("label");
      return;
    }
    for (const std::string& scope : split(attributes.node_name(), '/')) {
      // Inlining a branch or a loop's body adds a scope such as "_12". That number depends on all of the
      // graph, in which ranks may differ.
      if (scope.size() > 1 && scope[0] == '_' &&
          scope.find_first_not_of("0123456789", 1) == std::string::npos) {
        is_inlined_ = true;
      } else {
        name_ = name_.empty() || naming_ == Naming::kNodeEnd ? scope : cat(name_, "/", scope);
      }
    }
  }

  bool is_eager() const { return naming_ == Naming::kEager; }
  const std::string& of_node() const { return name_; }

  /// The iterations of a loop may be open at once. Those of an outer loop differ in the frame's id, which is
  /// left out where it is made from an inlined name: such loops finish a stateful body before the next.
  std::string of_run(Context* context) const {
    if (is_eager()) return name_;
    const int64_t iteration = api().iteration(context);
    const uint64_t frame = is_inlined_ ? 0 : api().frame_id(context);
    if (frame != 0) return cat(name_, " (iteration ", iteration, " of loop ", frame, ")");
    return iteration > 0 ? cat(name_, " (iteration ", iteration, ")") : name_;
  }

 private:
  Naming naming_;
  std::string name_;
  bool is_inlined_ = false;
};

void warn_of_copies() {
  static std::atomic<bool> has_warned = false;
  const std::shared_ptr<core::Runtime> running = runtime();
  if (has_warned.exchange(true)) return;
  running->options().say(
      core::LogLevel::kWarning,
      "TensorFlow's GPU tensors travel through host memory in some collectives, which is "
      "slower than NCCL. NCCL needs TensorFlow 2.19 or newer and a known number of dimensions, "
      "and for allgather, alltoall and sparse gradients also jit_compile.");
}

class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Finishes the step, now or later, unless it throws. Several threads may be in here at once.
  virtual void compute(const Step& step) const = 0;
};

class CollectiveKernel : public Kernel {
 public:
  CollectiveKernel(const NodeAttributes& attributes, bool is_on_gpu)
      : name_(attributes),
        is_on_gpu_(is_on_gpu),
        pattern_{.kind = attributes.number<core::Kind>("kind"),
                 .set = attributes.number("process_set"),
                 .op = attributes.number<core::ReduceOp>("reduction"),
                 .prescale = attributes.real("prescale_bits"),
                 .postscale = attributes.real("postscale_bits"),
                 .root = attributes.number("root"),
                 .tolerates_join = attributes.number<bool>("tolerates_join"),
                 .compression = attributes.number<core::Compression>("compression")} {
    const std::vector<std::string> lines = split(attributes.text("terms"), '\n');
    for (size_t i = 0; i + 1 < lines.size(); i += 2) pattern_.terms.push_back({lines[i], lines[i + 1]});
  }

  void compute(const Step& step) const override {
    if (is_on_gpu_) warn_of_copies();
    core::Collective collective = collective_for(step);
    if (name_.is_eager()) {
      deliver(step, *run(std::move(collective)));
      return step.finish();
    }
    start(std::move(collective), [step](core::Operation* operation, const core::Error* error) {
      try {
        if (error == nullptr) deliver(step, *operation);
      } catch (const std::exception& failure) {
        return step.finish(&failure);
      }
      step.finish(error);
    });
  }

 private:
  core::Collective collective_for(const Step& step) const {
    core::Collective collective = pattern_;
    collective.name = name_.of_run(step.context());
    collective.inputs = step.inputs();
    if (collective.kind == core::Kind::kAlltoall) take_splits(collective);
    if (!keeps_shape(collective.kind)) return collective;
    bool is_in_place = true;
    for (const ops::Tensor& input : collective.inputs) {
      collective.outputs.push_back(step.output_like(input, static_cast<int>(collective.outputs.size())));
      is_in_place &= collective.outputs.back().data == input.data;
    }
    if (is_in_place) collective.outputs.clear();
    return collective;
  }

  /// The last input holds the splits. If it is empty, the parts are equal.
  static void take_splits(core::Collective& collective) {
    const ops::Tensor splits = std::move(collective.inputs.back());
    collective.inputs.pop_back();
    if (splits.shape.size() != 1) {
      collective.refuse(core::ErrorCode::kInvalidArgument, "splits must be a vector, with a number of rows ",
                        "for each rank, but it has ", splits.shape.size(), " dimensions.");
    }
    const auto* rows = reinterpret_cast<const int64_t*>(splits.data);
    if (splits.shape[0] > 0) collective.splits.emplace(rows, rows + splits.shape[0]);
  }

  static void deliver(const Step& step, core::Operation& operation) {
    int index = 0;
    for (ops::OwnedTensor& result : operation.results) step.adopt(index++, std::move(result));
    if (operation.key.request->kind != core::Kind::kAlltoall) return;
    step.set_integers(index, {std::ssize(operation.received_splits)}, operation.received_splits);
  }

  RequestName name_;
  bool is_on_gpu_;
  core::Collective pattern_;
};

class CompareKernel : public Kernel {
 public:
  CompareKernel(const NodeAttributes& attributes, bool is_on_gpu)
      : name_(attributes),
        is_on_gpu_(is_on_gpu),
        pattern_{.name = name_.of_node(),
                 .set = attributes.number("process_set"),
                 .labels = split(attributes.text("labels"), '\n')} {}

  void compute(const Step& step) const override {
    if (is_on_gpu_) warn_of_copies();
    Weights weights = pattern_;
    weights.tensors = step.inputs();
    weights.labels.resize(weights.tensors.size());
    if (name_.is_eager()) {
      run_comparison(weights);
      return step.finish();
    }
    start_comparison(
        weights, [step](core::Operation* /*operation*/, const core::Error* error) { step.finish(error); });
  }

 private:
  RequestName name_;
  bool is_on_gpu_;
  Weights pattern_;
};

class JoinKernel : public Kernel {
 public:
  void compute(const Step& step) const override {
    const int64_t last_rank = runtime()->join();
    step.set_integers(0, {}, {&last_rank, 1});
    step.finish();
  }
};

class QueryKernel : public Kernel {
 public:
  explicit QueryKernel(const NodeAttributes& attributes)
      : query_(attributes.number<Query>("query")), set_(attributes.number("process_set")) {}

  void compute(const Step& step) const override {
    const int64_t value = query_ == Query::kIncluded ? inclusion() : answer(*runtime());
    step.set_integers(0, {}, {&value, 1});
    step.finish();
  }

 private:
  int answer(core::Runtime& running) const {
    if (query_ == Query::kRank) return running.placement().rank;
    if (query_ == Query::kLocalRank) return running.placement().local_rank;
    if (query_ == Query::kLocalSize) return running.placement().local_size;
    if (const auto members = running.find_members(set_)) return members->size();
    fail(core::ErrorCode::kInvalidArgument, "size_op: no process set has the id ", set_,
         ". Pass the process_set_id of a registered one.");
  }

  /// As in Horovod, -1 before init(), and -2 for an unknown set.
  int inclusion() const try {
    const std::shared_ptr<core::Runtime> running = runtime();
    const auto members = running->find_members(set_);
    return members ? static_cast<int>(members->contains(running->placement().rank)) : -2;
  } catch (const core::Error&) {
    return -1;
  }

  Query query_;
  int set_;
};

template <Task kTask, bool kIsOnGpu>
void* create_kernel(Construction* construction) try {
  const NodeAttributes attributes(construction);
  Kernel* kernel = nullptr;
  if constexpr (kTask == Task::kCollective) kernel = new CollectiveKernel(attributes, kIsOnGpu);
  if constexpr (kTask == Task::kCompare) kernel = new CompareKernel(attributes, kIsOnGpu);
  if constexpr (kTask == Task::kJoin) kernel = new JoinKernel;
  if constexpr (kTask == Task::kQuery) kernel = new QueryKernel(attributes);
  return kernel;
} catch (const std::exception& error) {
  const OwnedStatus status = make_status();
  api().set_status(status.get(), Code::kInvalidArgument, error.what());
  api().fail_construction(construction, status.get());
  return nullptr;
}

void compute_kernel(void* kernel, Context* context, DoneCallback* done) {
  const Step step(context, done);
  try {
    const FloatMode mode(FE_DFL_ENV);
    static_cast<const Kernel*>(kernel)->compute(step);
  } catch (const std::exception& error) {
    step.finish(&error);
  }
}

void delete_kernel(void* kernel) { delete static_cast<Kernel*>(kernel); }

template <bool kIsOnGpu>
void register_on_device(const char* op, Task task, std::span<const std::string> arguments) {
  constexpr std::array kCreators = {
      create_kernel<Task::kCollective, kIsOnGpu>, create_kernel<Task::kCompare, kIsOnGpu>,
      create_kernel<Task::kJoin, kIsOnGpu>, create_kernel<Task::kQuery, kIsOnGpu>};
  KernelBuilder* builder = api().new_kernel(
      op, kIsOnGpu ? "GPU" : "CPU", kCreators.at(static_cast<size_t>(task)), compute_kernel, delete_kernel);
  for (const std::string& argument : arguments) api().set_host_memory(builder, argument.c_str());
  const OwnedStatus status = make_status();
  api().register_kernel(op, builder, status.get());
  check(status.get());
}

}  // namespace

void register_kernels(const char* op, Task task, std::span<const std::string> arguments) {
  register_on_device<false>(op, task, {});
  register_on_device<true>(op, task, arguments);
}

}  // namespace hvd::python::graph::tensorflow
