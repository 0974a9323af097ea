#pragma once

#include <cstddef>
#include <cstdint>

#include "hvdcpp/types.h"

/// All that libhvdcpp exports. Programs use the headers that wrap it, not this one.
///
/// The library has a C++ runtime of its own, so only plain structs cross, and no exception. A function that
/// can fail returns a Failure, or null. Within one soname things are only added: functions, enumerators,
/// settings, and fields at the end of a struct that starts with its size, where zero means "as before".
namespace hvd::c_abi {

struct Runtime;
struct Operation;
struct Memory;
struct Reducer;

template <class T>
struct List {
  const T* items = nullptr;
  size_t count = 0;

  const T* begin() const { return items; }
  const T* end() const { return items + count; }
};

using Text = List<char>;

/// The exception of a callback, which the library passes back to the caller without looking at it.
using Thrown = void*;

enum class Code : int32_t {
  kInvalidArgument,
  kUnsupported,
  kMismatch,
  kPeerLost,
  kNotRunning,
  kDeadlock,
  kStall,
  kSystem,
  kTimeout,
  kOutOfMemory,
};

struct Failure {
  Code code = Code::kSystem;
  int32_t peer = -1;
  const char* message = nullptr;
  /// If it is set, the rest says nothing.
  Thrown thrown = nullptr;
};

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device{};
  List<int64_t> shape{};
  /// In elements; none for row-major.
  List<int64_t> strides{};
};

/// Overrides the environment. It is named as its field in hvd::Options, and is a number or a text.
struct Setting {
  const char* name = nullptr;
  double number = 0;
  Text text{};
};

/// Device memory of the application's.
struct Block {
  /// Null if memory has run out.
  void* data = nullptr;
  void* owner = nullptr;
  /// It may be called after the runtime has been freed.
  void (*free)(void* owner) = nullptr;
};

struct Start {
  size_t size = sizeof(Start);
  List<Setting> settings{};
  List<int32_t> ranks{};
  const uintptr_t* comm = nullptr;
  size_t process_set_count = 0;

  /// The first argument of each callback. Any of them may be null.
  void* context = nullptr;
  void (*log)(void*, LogLevel, Text) = nullptr;
  Thrown (*interrupt)(void*) = nullptr;
  Thrown (*current_stream)(void*, int32_t gpu, CudaStream*) = nullptr;
  /// Whether the calling thread works for one that waits for it.
  bool (*is_helper_thread)(void*) = nullptr;
  /// False if the application has no allocator. The block belongs to that stream.
  bool (*allocate_on_gpu)(void*, size_t size, int32_t gpu, CudaStream, Block*) = nullptr;
};

struct Placement {
  int32_t rank = 0;
  int32_t size = 0;
  int32_t local_rank = 0;
  int32_t local_size = 0;
  int32_t cross_rank = 0;
  int32_t cross_size = 0;
};

enum class Kind : int32_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kReduce,
  kGather,
  kScatter,
  kSend,
  kReceive
};

struct Collective {
  size_t size = sizeof(Collective);
  Kind kind = Kind::kAllreduce;
  int32_t set = 0;
  Text name{};
  List<Tensor> inputs{};
  /// None to work in place or, where the shape changes, for results that the library allocates.
  List<Tensor> outputs{};
  Op op = Op::kSum;
  /// The global rank of the root, the destination or the source.
  int32_t root = 0;
  double prescale = 1;
  double postscale = 1;
  /// None for equal parts.
  List<int64_t> splits{};
  /// Lets ranks in join() take part in an allgather.
  bool tolerates_join = false;
  bool is_awaited_at_once = false;
  /// Read only for a send or a receive. In programs that know neither, these bytes are padding.
  int32_t tag = 0;
};

/// Something that must be the same on all ranks, in words for an error.
struct Term {
  Text subject{};
  Text value{};
};

using Indices = List<size_t>;
/// Owns the memory of lent tensors until `release`.
using Loan = void*;

enum class Change : int32_t { kNone, kEdited, kCleared };

/// An optimizer's gradients, as the reducer works on them. Arrays for results hold an entry for each
/// parameter that was asked about.
struct Gradients {
  size_t size = sizeof(Gradients);
  void* context = nullptr;
  /// -1 for no gradient, else its number of sparse dimensions.
  Thrown (*forms)(void*, Indices, int32_t* forms) = nullptr;
  Thrown (*lend)(void*, Indices, bool in_pass, Tensor* tensors, Loan*) = nullptr;
  Thrown (*settle)(Loan) = nullptr;
  void (*release)(Loan) = nullptr;
  Thrown (*reduce_sparse)(void*, size_t parameter, int32_t sparse_dims, Text name) = nullptr;
  Thrown (*set_aside)(void*, size_t parameter) = nullptr;
  Thrown (*put_back)(void*, size_t parameter) = nullptr;
  Thrown (*scale)(void*, size_t parameter, double factor) = nullptr;
  Thrown (*remember)(void*) = nullptr;
  Thrown (*is_remembered)(void*, size_t parameter, bool*) = nullptr;
  Thrown (*is_final)(void*, size_t parameter, bool*) = nullptr;
  Thrown (*is_replaced)(void*, size_t parameter, bool*) = nullptr;
  /// In host memory: the values of all gradients, or all weights. A digest may stand for a GPU's weights.
  Thrown (*show)(void*, bool weights, Tensor* tensors, Loan*) = nullptr;
  Thrown (*weights_were_edited)(void*, bool*) = nullptr;

  // hvdcpp_connect_optimizer needs these two, and hvdcpp_add_reducer does not use them.

  /// From now on, report the gradients of these parameters and of no others. When a parameter changes hands,
  /// its new owner is told first. The last call names no parameters.
  Thrown (*hook)(void*, Indices) = nullptr;
  /// Turns a gradient that `lend` has made dense into a sparse one again.
  Thrown (*make_sparse)(void*, size_t parameter, int32_t sparse_dims) = nullptr;

  // With these three, the loop and the hyperparameters are checked, and the weights at the end of the job.

  /// Records the identity and version of these gradients, for `change`.
  Thrown (*note)(void*, Indices) = nullptr;
  /// Only with `may_read` does it look at values, to tell gradients that were zeroed from edited ones.
  Thrown (*change)(void*, bool may_read, Change*) = nullptr;
  /// A hash of the learning rates.
  Thrown (*hyperparameters)(void*, uint64_t*) = nullptr;
};

struct Optimizer {
  size_t size = sizeof(Optimizer);
  int32_t set = 0;
  Op op = Op::kAverage;
  double predivide = 1;
  Compression compression = Compression::kNone;
  int32_t passes_per_step = 1;
  Text class_name{};
  bool sparse_as_dense = false;
};

/// A parameter that can have a gradient. An optimizer lists each one once.
struct OptimizerParameter {
  /// Identifies it within the process for as long as an optimizer holds it.
  const void* key = nullptr;
  Text name{};
  size_t bytes = 0;
  /// Such as "float32 [2, 3]" and "cpu".
  Text dtype_and_shape{};
  Text device{};
  /// The index of the first parameter group that holds it.
  int32_t group = 0;
};

/// For hvdcpp_add_reducer, as is the next struct.
struct Parameter {
  Text name{};
  size_t bytes = 0;
  /// Its position in the predecessor, or -1.
  int64_t previous = -1;
};

struct Reduction {
  size_t size = sizeof(Reduction);
  int32_t set = 0;
  Op op = Op::kAverage;
  double predivide = 1;
  Compression compression = Compression::kNone;
  int32_t passes_per_step = 1;
  List<Parameter> parameters{};
  List<Term> terms{};
  const Gradients* gradients = nullptr;
  /// The reducer that this one takes over from, or null.
  const Reducer* predecessor = nullptr;
};

enum class Event : int32_t {
  kAccumulating,  ///< Autograd is about to add to the gradient of parameter `value`.
  kAccumulated,
  kCleared,
  kLoaded,
  kSyncing,  ///< Passes reduce only while `value` is not 0.
};

#pragma GCC visibility push(default)
extern "C" {

const char* hvdcpp_version() noexcept;
void hvdcpp_free_failure(Failure*) noexcept;

Failure* hvdcpp_start(const Start*, Runtime**, Placement*) noexcept;
void hvdcpp_shutdown(Runtime*) noexcept;
/// Its operations and reducers must be freed first.
void hvdcpp_free_runtime(Runtime*) noexcept;

Failure* hvdcpp_barrier(Runtime*, int32_t set) noexcept;
Failure* hvdcpp_join(Runtime*, int32_t gpu, int32_t* last_rank) noexcept;
Failure* hvdcpp_agree(Runtime*, Text topic, List<Term> terms) noexcept;
Failure* hvdcpp_add_process_set(Runtime*, List<int32_t> ranks, int32_t* set) noexcept;
Failure* hvdcpp_remove_process_set(Runtime*, int32_t set) noexcept;
/// Only the members call these two. A time limit is in seconds.
Failure* hvdcpp_add_group(Runtime*, Text key, List<int32_t> ranks, double time_limit, int32_t* set) noexcept;
Failure* hvdcpp_remove_group(Runtime*, int32_t set) noexcept;
Failure* hvdcpp_start_timeline(Runtime*, Text path, bool mark_cycles) noexcept;
Failure* hvdcpp_stop_timeline(Runtime*) noexcept;

/// Fails if Adasum is not defined for this set and this number of ranks. hvdcpp_submit does not check that.
Failure* hvdcpp_check_adasum(Runtime*, int32_t set, bool on_gpu) noexcept;
Failure* hvdcpp_submit(Runtime*, const Collective*, Operation**) noexcept;
/// For a call whose outputs found no room on the GPU. The operation fails on all members.
Failure* hvdcpp_submit_out_of_memory(Runtime*, const Collective*, Operation**) noexcept;
Failure* hvdcpp_poll(Operation*, bool* is_done) noexcept;
Failure* hvdcpp_wait(Operation*) noexcept;
/// If it fails with kTimeout, the operation may still be pending.
Failure* hvdcpp_wait_for(Operation*, double seconds) noexcept;
/// Unless it fails, it calls `callback(context)` once, before a wait for the operation sees the end.
Failure* hvdcpp_on_completion(Operation*, void (*callback)(void*), void* context) noexcept;
/// After a wait. `tensor` is valid until the memory is freed, which may be after the runtime.
Failure* hvdcpp_take_result(Operation*, size_t index, Tensor* tensor, Memory**) noexcept;
/// The `owner` of the Block that holds a result, or null.
void* hvdcpp_block_owner(const Memory* memory) noexcept;
void hvdcpp_received_splits(const Operation* operation, List<int64_t>* splits) noexcept;
/// After a wait for a receive: the sender's global rank.
int32_t hvdcpp_sender(const Operation* operation) noexcept;
void hvdcpp_free_operation(Operation*) noexcept;
void hvdcpp_free_memory(Memory*) noexcept;

/// Whether the next function has any use now. It has none while the current stream captures a CUDA graph.
bool hvdcpp_checks_unwrapped_weights(Runtime*) noexcept;
/// For a weight, in host memory, that has been updated without a DistributedOptimizer since its broadcast. It
/// logs a warning if the previous rank passes other bits for the same key, after the same collectives.
Failure* hvdcpp_compare_unwrapped_weight(Runtime*, Text key, Text name, const Tensor* weight) noexcept;

// Calls on the reducers of one runtime must take turns.

/// Fails for options that cannot be right. It does not look at `set`.
Failure* hvdcpp_check_optimizer(const Optimizer*) noexcept;
/// This rank must be a member of the set. The reducer does nothing until it is connected.
Failure* hvdcpp_add_optimizer(Runtime*, const Optimizer*, Reducer**) noexcept;
/// All members call it together, at first and whenever the parameters have changed. A parameter that several
/// optimizers hold is reduced by the one that was connected last.
Failure* hvdcpp_connect_optimizer(Reducer*, List<OptimizerParameter>, const Gradients*) noexcept;
/// Reduces the gradients that are still local.
Failure* hvdcpp_synchronize_optimizer(Reducer*, bool is_step) noexcept;
/// In a step with a closure, call this each time the closure has returned, and the next when the step has.
Failure* hvdcpp_synchronize_after_closure(Reducer*) noexcept;
Failure* hvdcpp_end_step_with_closure(Reducer*) noexcept;
Failure* hvdcpp_tell_reducer(Reducer*, Event, size_t value) noexcept;
Failure* hvdcpp_end_pass(Runtime*) noexcept;
Failure* hvdcpp_abandon_pass(Runtime*) noexcept;
void hvdcpp_free_reducer(Reducer*) noexcept;

// This rank's residual of a parameter under Compression::kInt8. These two may be called at any time.

/// Fills `values` only if the rank holds that many.
Failure* hvdcpp_get_residual(Reducer*, const void* key, float* values, size_t count, bool* is_held) noexcept;
/// No values stand for zeros.
Failure* hvdcpp_set_residual(Reducer*, const void* key, List<float> values) noexcept;

// These two serve an adapter that decides itself who owns a shared parameter, and what the ranks compare.
// Programs that were built against the first release call them.

Failure* hvdcpp_add_reducer(Runtime*, const Reduction*, Reducer**) noexcept;
/// Completes the reduction for `reducers[0]`. The others reduce parameters that it shares with them.
Failure* hvdcpp_synchronize_reducers(List<Reducer*> reducers, bool is_step) noexcept;
}
#pragma GCC visibility pop

}  // namespace hvd::c_abi
