#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "hvdcpp/detail/session.h"

namespace hvd::detail {

/// A collective, before it has its tensors.
struct Call {
  Call(c_abi::Kind kind, const CallOptions& options) : process_set(options.process_set) {
    collective.kind = kind;
    collective.name = list_of(options.name);
  }

  Call(c_abi::Kind kind, const ReduceOptions& options) : process_set(options.process_set) {
    collective.kind = kind;
    collective.name = list_of(options.name);
    collective.op = options.op;
    collective.prescale = options.prescale;
    collective.postscale = options.postscale;
  }

  Call(c_abi::Kind kind, const MessageOptions& options) : process_set(options.process_set) {
    collective.kind = kind;
    collective.tag = options.tag;
  }

  /// `root` may also be a destination or a source.
  template <class Settings>
  Call(c_abi::Kind kind, int root, const Settings& options) : Call(kind, options) {
    collective.root = root;
  }

  static Call broadcast(int root, const CallOptions& options) {
    return {c_abi::Kind::kBroadcast, root, options};
  }

  static Call scatter(int root, const std::vector<int64_t>& splits, const CallOptions& options) {
    Call call(c_abi::Kind::kScatter, root, options);
    call.collective.splits = list_of(splits);
    return call;
  }

  static Call alltoall(const std::vector<int64_t>& splits, const CallOptions& options) {
    Call call(c_abi::Kind::kAlltoall, options);
    call.collective.splits = list_of(splits);
    return call;
  }

  /// The caller will do the work itself, which saves two thread switches.
  Call blocking() const {
    Call call = *this;
    call.collective.is_awaited_at_once = true;
    return call;
  }

  /// Whether that rank gets a result. If not, its outputs are not even looked at.
  bool writes_on(int rank) const {
    const bool is_for_root =
        collective.kind == c_abi::Kind::kReduce || collective.kind == c_abi::Kind::kGather;
    return !is_for_root || rank == collective.root;
  }

  c_abi::Collective collective;
  const std::optional<ProcessSet>& process_set;
  /// The GPU had no room for the outputs, so the call is to fail on all members.
  bool lacks_memory = false;
};

/// A submitted collective. Destroying it waits, because it writes to memory that it does not own.
class Operation {
 public:
  Operation(std::shared_ptr<Session> session, Call call, std::span<const c_abi::Tensor> inputs,
            std::span<const c_abi::Tensor> outputs = {})
      : session_(std::move(session)), tensor_count_(inputs.size()) {
    call.collective.set = session_->id_of(call.process_set);
    call.collective.inputs = list_of(inputs);
    if (call.writes_on(session_->placement().rank)) call.collective.outputs = list_of(outputs);
    if (call.collective.kind == c_abi::Kind::kAllreduce && call.collective.op == Op::kAdasum) {
      const bool on_gpu = !inputs.empty() && inputs[0].device.is_cuda();
      check(c_abi::hvdcpp_check_adasum(session_->runtime(), call.collective.set, on_gpu));
    }
    const auto submit = call.lacks_memory ? c_abi::hvdcpp_submit_out_of_memory : c_abi::hvdcpp_submit;
    check(submit(session_->runtime(), &call.collective, &operation_));
  }
  Operation(Operation&& other) noexcept
      : session_(std::move(other.session_)),
        tensor_count_(other.tensor_count_),
        operation_(std::exchange(other.operation_, nullptr)),
        was_awaited_(other.was_awaited_),
        has_timed_out_(other.has_timed_out_),
        was_seen_done_(other.was_seen_done_.load()) {}
  Operation& operator=(Operation&&) = delete;

  ~Operation() {
    if (operation_ == nullptr) return;
    if (!was_awaited_ && has_timed_out_) leave_if_pending();
    if (!was_awaited_) ignore(c_abi::hvdcpp_wait(operation_));
    c_abi::hvdcpp_free_operation(operation_);
  }

  bool poll() const {
    bool is_done = false;
    check(c_abi::hvdcpp_poll(operation_, &is_done));
    if (is_done) was_seen_done_ = true;
    return is_done;
  }
  /// Whether `poll` has told the caller that the tensors are free again.
  bool was_seen_done() const { return was_seen_done_; }

  Operation& wait() {
    was_awaited_ = true;
    check(c_abi::hvdcpp_wait(operation_));
    return *this;
  }

  /// If it throws, the operation may still be pending.
  void wait_for(Seconds limit) try {
    check(c_abi::hvdcpp_wait_for(operation_, limit.count()));
  } catch (const TimeoutError&) {
    has_timed_out_ = true;
    throw;
  }

  void on_completion(std::function<void()> callback) {
    using Callback = std::function<void()>;
    auto owned = std::make_unique<Callback>(std::move(callback));
    const auto run = [](void* context) noexcept {
      try {
        (*std::unique_ptr<Callback>(static_cast<Callback*>(context)))();
      } catch (...) {  // The runtime's own thread has no caller to throw to.
      }
    };
    check(c_abi::hvdcpp_on_completion(operation_, run, owned.get()));
    static_cast<void>(owned.release());
  }

  int sender() const { return c_abi::hvdcpp_sender(operation_); }

  Tensor take_result(size_t index) {
    c_abi::Tensor made;
    c_abi::Memory* memory = nullptr;
    check(c_abi::hvdcpp_take_result(operation_, index, &made, &memory));
    std::shared_ptr<void> owner(memory, c_abi::hvdcpp_free_memory);
    TensorView view(made.data, made.dtype, Shape(made.shape.begin(), made.shape.end()), {}, made.device);
    if (void* block = c_abi::hvdcpp_block_owner(memory)) owner = *static_cast<std::shared_ptr<void>*>(block);
    return {std::move(view), std::move(owner)};
  }

  std::vector<Tensor> take_results() {
    std::vector<Tensor> results;
    results.reserve(tensor_count_);
    for (size_t index = 0; index < tensor_count_; ++index) results.push_back(take_result(index));
    return results;
  }

  std::vector<int64_t> received_splits() const {
    c_abi::List<int64_t> splits{};
    c_abi::hvdcpp_received_splits(operation_, &splits);
    return {splits.begin(), splits.end()};
  }

 private:
  /// The caller has given up, and is about to free the tensors. Waiting on would hang it, and the other ranks
  /// cannot be told to forget the call.
  void leave_if_pending() noexcept {
    bool is_done = false;
    ignore(c_abi::hvdcpp_poll(operation_, &is_done));
    if (!is_done) c_abi::hvdcpp_shutdown(session_->runtime());
  }

  std::shared_ptr<Session> session_;
  size_t tensor_count_;
  c_abi::Operation* operation_ = nullptr;
  bool was_awaited_ = false;
  bool has_timed_out_ = false;
  mutable std::atomic<bool> was_seen_done_ = false;
};

}  // namespace hvd::detail
