#pragma once

#if __cplusplus < 202002L
#error "hvdcpp needs C++20. Compile with -std=c++20, as linking the CMake target hvdcpp::hvdcpp does."
#endif

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "hvdcpp/errors.h"
#include "hvdcpp/options.h"
#include "hvdcpp/pending.h"
#include "hvdcpp/tensor.h"

namespace hvd {

/// The version of the library that is loaded, such as "0.2.0".
inline std::string_view version() { return c_abi::hvdcpp_version(); }

/// What an alltoall brought: all rows, in the members' order, and how many came from each.
template <class Rows = Tensor>
struct Received {
  Rows tensor;
  std::vector<int64_t> splits;
};

/// This process's part in a job, started by hvdrun, by mpirun or srun, or alone as its only rank.
///
/// Any thread may call it. In a forked child only the ranks and sizes can be asked. It leaves signals and the
/// end of the process to the program, except in a job on several hosts that no MPI launcher started. There it
/// handles SIGSEGV inside MPI's calls, and exits if MPI is stuck waiting for a dead rank.
///
/// A form with an `output` writes the result there, so that must have the result's dtype and shape. A root, a
/// destination and a source are global ranks, in a process set too.
class Runtime {
  using Inputs = std::vector<ConstTensorView>;
  using Outputs = std::vector<TensorView>;
  using Splits = std::vector<int64_t>;

 public:
  /// Returns when all ranks have arrived.
  explicit Runtime(Options options = {}) : session_(std::make_shared<detail::Session>(std::move(options))) {
    for (const auto& ranks : session_->options().process_sets)
      initial_sets_.push_back(add_process_set(ranks));
  }
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime() { shutdown(); }

  /// Leaves the job, and fails what is still pending. Ranks that go on without this one get a PeerLostError.
  void shutdown() noexcept { c_abi::hvdcpp_shutdown(session_->runtime()); }

  int rank() const { return session_->placement().rank; }
  int size() const { return session_->placement().size; }
  /// Among the ranks of this host.
  int local_rank() const { return session_->placement().local_rank; }
  int local_size() const { return session_->placement().local_size; }
  /// Among the ranks with this local rank, one on each host.
  int cross_rank() const { return session_->placement().cross_rank; }
  int cross_size() const { return session_->placement().cross_size; }

  /// Overwrites `data` with its reduction over the ranks; by default the average.
  void allreduce(const TensorView& data, const ReduceOptions& options = {}) {
    start(Call(Kind::kAllreduce, options).blocking(), data).wait();
  }
  /// The two may overlap.
  void allreduce(const ConstTensorView& input, const TensorView& output, const ReduceOptions& options = {}) {
    start(Call(Kind::kAllreduce, options).blocking(), input, output).wait();
  }
  /// Overwrites a variable with its reduction, and returns that.
  template <Element T>
  T allreduce(T& number, const ReduceOptions& options = {}) {
    allreduce(TensorView(&number, {}), options);
    return number;
  }
  /// Returns the reduction of a constant or a temporary.
  template <Element T>
  [[nodiscard]] T allreduce(const T& number, const ReduceOptions& options = {}) {
    T copy = number;
    return allreduce(copy, options);
  }
  /// Several tensors, of any dtypes, as one operation. Memory that comes twice is reduced once.
  void grouped_allreduce(const std::vector<TensorView>& data, const ReduceOptions& options = {}) {
    start(Call(Kind::kAllreduce, options).blocking(), data).wait();
  }
  /// This is a template, like the other grouped forms with outputs, so that `{}` still means the options.
  template <class = void>
  void grouped_allreduce(const Inputs& inputs, const Outputs& outputs, const ReduceOptions& options = {}) {
    start(Call(Kind::kAllreduce, options).blocking(), inputs, outputs).wait();
  }

  /// Like `allreduce`, but only the root gets the result. The others' `data` stays as it is.
  void reduce(const TensorView& data, int root, const ReduceOptions& options = {}) {
    start(Call(Kind::kReduce, root, options).blocking(), data).wait();
  }
  /// Only the root's `output` is used.
  void reduce(const ConstTensorView& input, int root, const TensorView& output,
              const ReduceOptions& options = {}) {
    start(Call(Kind::kReduce, root, options).blocking(), input, output).wait();
  }
  /// Returns the reduction on the root, and `number` on the others.
  template <Element T>
  T reduce(T& number, int root, const ReduceOptions& options = {}) {
    reduce(TensorView(&number, {}), root, options);
    return number;
  }
  template <Element T>
  [[nodiscard]] T reduce(const T& number, int root, const ReduceOptions& options = {}) {
    T copy = number;
    return reduce(copy, root, options);
  }

  /// Overwrites `data` with that of `root`.
  void broadcast(const TensorView& data, int root, const CallOptions& options = {}) {
    start(Call::broadcast(root, options).blocking(), data).wait();
  }
  void broadcast(const ConstTensorView& input, int root, const TensorView& output,
                 const CallOptions& options = {}) {
    start(Call::broadcast(root, options).blocking(), input, output).wait();
  }
  template <Element T>
  T broadcast(T& number, int root, const CallOptions& options = {}) {
    broadcast(TensorView(&number, {}), root, options);
    return number;
  }
  template <Element T>
  [[nodiscard]] T broadcast(const T& number, int root, const CallOptions& options = {}) {
    T copy = number;
    return broadcast(copy, root, options);
  }

  /// Whether `flag` is true on any member. All get the same answer, and so can skip a bad batch together.
  [[nodiscard]] bool any_rank(bool flag, const CallOptions& options = {}) {
    return allreduce(flag, {.op = Op::kMax, .name = options.name, .process_set = options.process_set});
  }

  /// Joins the ranks' tensors along the first dimension, in which they may differ. A scalar is one row.
  Tensor allgather(const ConstTensorView& input, const CallOptions& options = {}) {
    return one(start(Call(Kind::kAllgather, options).blocking(), input).wait());
  }
  void allgather(const ConstTensorView& input, const TensorView& output, const CallOptions& options = {}) {
    start(Call(Kind::kAllgather, options).blocking(), input, output).wait();
  }
  template <Element T>
  Tensor allgather(const T& number, const CallOptions& options = {}) {
    return allgather(ConstTensorView(&number, {}), options);
  }
  std::vector<Tensor> grouped_allgather(const std::vector<ConstTensorView>& inputs,
                                        const CallOptions& options = {}) {
    return all(start(Call(Kind::kAllgather, options).blocking(), inputs).wait());
  }
  template <class = void>
  void grouped_allgather(const Inputs& inputs, const Outputs& outputs, const CallOptions& options = {}) {
    start(Call(Kind::kAllgather, options).blocking(), inputs, outputs).wait();
  }

  /// Like `allgather`, but only the root gets the rows. The others get a tensor with none.
  Tensor gather(const ConstTensorView& input, int root, const CallOptions& options = {}) {
    return one(start(Call(Kind::kGather, root, options).blocking(), input).wait());
  }
  /// Only the root's `output` is used.
  void gather(const ConstTensorView& input, int root, const TensorView& output,
              const CallOptions& options = {}) {
    start(Call(Kind::kGather, root, options).blocking(), input, output).wait();
  }
  template <Element T>
  Tensor gather(const T& number, int root, const CallOptions& options = {}) {
    return gather(ConstTensorView(&number, {}), root, options);
  }

  /// Member m gets `splits[m]` of the root's rows or, with no splits, a share as in `reducescatter`. The
  /// others' `input` gives only the dtype and the shape of a row, and may be empty.
  Tensor scatter(const ConstTensorView& input, int root, const Splits& splits = {},
                 const CallOptions& options = {}) {
    return one(start(Call::scatter(root, splits, options).blocking(), input).wait());
  }
  void scatter(const ConstTensorView& input, int root, const Splits& splits, const TensorView& output,
               const CallOptions& options = {}) {
    start(Call::scatter(root, splits, options).blocking(), input, output).wait();
  }

  /// Sends `splits[m]` rows to member m or, with no splits, equal parts.
  Received<> alltoall(const ConstTensorView& input, const std::vector<int64_t>& splits = {},
                      const CallOptions& options = {}) {
    return received(start(Call::alltoall(splits, options).blocking(), input).wait());
  }
  /// Returns how many rows came from each member.
  Splits alltoall(const ConstTensorView& input, const Splits& splits, const TensorView& output,
                  const CallOptions& options = {}) {
    return start(Call::alltoall(splits, options).blocking(), input, output).wait().received_splits();
  }

  /// This rank's rows of the average or the sum. Where they do not divide, the first ranks get one more.
  Tensor reducescatter(const ConstTensorView& input, const ReduceOptions& options = {}) {
    return one(start(Call(Kind::kReducescatter, options).blocking(), input).wait());
  }
  void reducescatter(const ConstTensorView& input, const TensorView& output,
                     const ReduceOptions& options = {}) {
    start(Call(Kind::kReducescatter, options).blocking(), input, output).wait();
  }
  std::vector<Tensor> grouped_reducescatter(const std::vector<ConstTensorView>& inputs,
                                            const ReduceOptions& options = {}) {
    return all(start(Call(Kind::kReducescatter, options).blocking(), inputs).wait());
  }
  template <class = void>
  void grouped_reducescatter(const Inputs& inputs, const Outputs& outputs,
                             const ReduceOptions& options = {}) {
    start(Call(Kind::kReducescatter, options).blocking(), inputs, outputs).wait();
  }

  /// Returns when `destination` has received it. Of two ranks that send to each other, one must receive
  /// first, or use `send_async`.
  void send(const ConstTensorView& data, int destination, const MessageOptions& options = {}) {
    start(Call(Kind::kSend, destination, options).blocking(), data).wait();
  }
  template <Element T>
  void send(const T& number, int destination, const MessageOptions& options = {}) {
    send(ConstTensorView(&number, {}), destination, options);
  }
  /// Overwrites `data` with a message of the same dtype and shape, and returns the sender's rank.
  int recv(const TensorView& data, int source = kAnySource, const MessageOptions& options = {}) {
    return start(Call(Kind::kReceive, source, options).blocking(), data).wait().sender();
  }
  template <Element T>
  int recv(T& number, int source = kAnySource, const MessageOptions& options = {}) {
    return recv(TensorView(&number, {}), source, options);
  }

  // Each of these starts the call of that name, and returns at once.

  Pending<> allreduce_async(const TensorView& data, const ReduceOptions& options = {}) {
    return {start(Call(Kind::kAllreduce, options), data), nothing};
  }
  Pending<> allreduce_async(const ConstTensorView& input, const TensorView& output,
                            const ReduceOptions& options = {}) {
    return {start(Call(Kind::kAllreduce, options), input, output), nothing};
  }
  Pending<> grouped_allreduce_async(const std::vector<TensorView>& data, const ReduceOptions& options = {}) {
    return {start(Call(Kind::kAllreduce, options), data), nothing};
  }
  template <class = void>
  Pending<> grouped_allreduce_async(const Inputs& inputs, const Outputs& outputs,
                                    const ReduceOptions& options = {}) {
    return {start(Call(Kind::kAllreduce, options), inputs, outputs), nothing};
  }
  Pending<> reduce_async(const TensorView& data, int root, const ReduceOptions& options = {}) {
    return {start(Call(Kind::kReduce, root, options), data), nothing};
  }
  Pending<> reduce_async(const ConstTensorView& input, int root, const TensorView& output,
                         const ReduceOptions& options = {}) {
    return {start(Call(Kind::kReduce, root, options), input, output), nothing};
  }
  Pending<> broadcast_async(const TensorView& data, int root, const CallOptions& options = {}) {
    return {start(Call::broadcast(root, options), data), nothing};
  }
  Pending<> broadcast_async(const ConstTensorView& input, int root, const TensorView& output,
                            const CallOptions& options = {}) {
    return {start(Call::broadcast(root, options), input, output), nothing};
  }
  Pending<Tensor> allgather_async(const ConstTensorView& input, const CallOptions& options = {}) {
    return {start(Call(Kind::kAllgather, options), input), one};
  }
  Pending<> allgather_async(const ConstTensorView& input, const TensorView& output,
                            const CallOptions& options = {}) {
    return {start(Call(Kind::kAllgather, options), input, output), nothing};
  }
  Pending<std::vector<Tensor>> grouped_allgather_async(const std::vector<ConstTensorView>& inputs,
                                                       const CallOptions& options = {}) {
    return {start(Call(Kind::kAllgather, options), inputs), all};
  }
  template <class = void>
  Pending<> grouped_allgather_async(const Inputs& inputs, const Outputs& outputs,
                                    const CallOptions& options = {}) {
    return {start(Call(Kind::kAllgather, options), inputs, outputs), nothing};
  }
  Pending<Tensor> gather_async(const ConstTensorView& input, int root, const CallOptions& options = {}) {
    return {start(Call(Kind::kGather, root, options), input), one};
  }
  Pending<> gather_async(const ConstTensorView& input, int root, const TensorView& output,
                         const CallOptions& options = {}) {
    return {start(Call(Kind::kGather, root, options), input, output), nothing};
  }
  Pending<Tensor> scatter_async(const ConstTensorView& input, int root, const Splits& splits = {},
                                const CallOptions& options = {}) {
    return {start(Call::scatter(root, splits, options), input), one};
  }
  Pending<> scatter_async(const ConstTensorView& input, int root, const Splits& splits,
                          const TensorView& output, const CallOptions& options = {}) {
    return {start(Call::scatter(root, splits, options), input, output), nothing};
  }
  Pending<Received<>> alltoall_async(const ConstTensorView& input, const std::vector<int64_t>& splits = {},
                                     const CallOptions& options = {}) {
    return {start(Call::alltoall(splits, options), input), received};
  }
  Pending<Splits> alltoall_async(const ConstTensorView& input, const Splits& splits, const TensorView& output,
                                 const CallOptions& options = {}) {
    return {start(Call::alltoall(splits, options), input, output), &Operation::received_splits};
  }
  Pending<Tensor> reducescatter_async(const ConstTensorView& input, const ReduceOptions& options = {}) {
    return {start(Call(Kind::kReducescatter, options), input), one};
  }
  Pending<> reducescatter_async(const ConstTensorView& input, const TensorView& output,
                                const ReduceOptions& options = {}) {
    return {start(Call(Kind::kReducescatter, options), input, output), nothing};
  }
  Pending<std::vector<Tensor>> grouped_reducescatter_async(const std::vector<ConstTensorView>& inputs,
                                                           const ReduceOptions& options = {}) {
    return {start(Call(Kind::kReducescatter, options), inputs), all};
  }
  template <class = void>
  Pending<> grouped_reducescatter_async(const Inputs& inputs, const Outputs& outputs,
                                        const ReduceOptions& options = {}) {
    return {start(Call(Kind::kReducescatter, options), inputs, outputs), nothing};
  }
  Pending<> send_async(const ConstTensorView& data, int destination, const MessageOptions& options = {}) {
    return {start(Call(Kind::kSend, destination, options), data), nothing};
  }
  Pending<int> recv_async(const TensorView& data, int source = kAnySource,
                          const MessageOptions& options = {}) {
    return {start(Call(Kind::kReceive, source, options), data), &Operation::sender};
  }

  /// Waits until every member has called it, but not for earlier asynchronous calls.
  void barrier(const std::optional<ProcessSet>& process_set = {}) {
    detail::check(c_abi::hvdcpp_barrier(session_->runtime(), session_->id_of(process_set)));
  }

  /// For a rank that has no more data: adds nothing to the others' all-reduces until all have joined, and
  /// returns the last one. `gpu` serves CUDA tensors if this rank has used none; by default its local rank.
  int join(int gpu = -1) {
    int32_t last = 0;
    detail::check(c_abi::hvdcpp_join(session_->runtime(), gpu, &last));
    return last;
  }

  /// All ranks call these two, members or not.
  ProcessSet add_process_set(std::vector<int> ranks) { return session_->add_process_set(std::move(ranks)); }
  void remove_process_set(const ProcessSet& process_set) { session_->remove_process_set(process_set); }
  /// Those of `Options::process_sets`, in that order.
  const std::vector<ProcessSet>& initial_process_sets() const { return initial_sets_; }

  /// A process set that only its members ask for, each with the same `key` and `ranks`, whose order it keeps.
  /// It returns when all of them have. If this call or one on the group waits for longer than `time_limit`,
  /// it throws a TimeoutError and the group ends on all members. Zero is no limit.
  ProcessSet add_group(std::string_view key, std::vector<int> ranks, Seconds time_limit = {}) {
    return session_->add_group(key, std::move(ranks), time_limit);
  }
  /// It does not block. The group ends when all its members have called it.
  void remove_group(const ProcessSet& group) { session_->remove_group(group); }

  /// Rank 0's calls start and end a trace of all ranks, which it writes to `path`.
  void start_timeline(std::string_view path, bool mark_cycles = false) {
    detail::check(c_abi::hvdcpp_start_timeline(session_->runtime(), detail::list_of(path), mark_cycles));
  }
  void stop_timeline() { detail::check(c_abi::hvdcpp_stop_timeline(session_->runtime())); }

 private:
  using Call = detail::Call;
  using Kind = c_abi::Kind;
  using Operation = detail::Operation;

  /// For adapters.
  friend const std::shared_ptr<detail::Session>& session_of(const Runtime& runtime) {
    return runtime.session_;
  }

  template <class Void>
  Operation start(const Call& call, const BasicTensorView<Void>& view) {
    const c_abi::Tensor tensor = detail::describe(view);
    return {session_, call, {&tensor, 1}};
  }
  Operation start(const Call& call, const ConstTensorView& input, const TensorView& output) {
    const c_abi::Tensor from = detail::describe(input);
    const c_abi::Tensor to = detail::describe(output);
    return {session_, call, {&from, 1}, {&to, 1}};
  }
  template <class View>
  Operation start(const Call& call, const std::vector<View>& views) {
    return {session_, call, detail::describe(views)};
  }
  Operation start(const Call& call, const Inputs& inputs, const Outputs& outputs) {
    if (inputs.size() != outputs.size()) {
      throw InvalidArgumentError("the numbers of inputs and outputs differ. Pass one output for each input.");
    }
    return {session_, call, detail::describe(inputs), detail::describe(outputs)};
  }

  static void nothing(Operation& /*done*/) {}
  static Tensor one(Operation& done) { return done.take_result(0); }
  static std::vector<Tensor> all(Operation& done) { return done.take_results(); }
  static Received<> received(Operation& done) { return {done.take_result(0), done.received_splits()}; }

  std::shared_ptr<detail::Session> session_;
  std::vector<ProcessSet> initial_sets_;
};

}  // namespace hvd
