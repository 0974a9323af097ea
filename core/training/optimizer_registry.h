#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/training/round_scheduler.h"

/// The rules of DistributedOptimizer that do not depend on a framework. Adapters call only what is here.
namespace hvd::core {

/// Throws for options that cannot be right.
void check_options(const ReducerOptions& options);
/// Throws if a parameter on that kind of device, such as "cpu", cannot be reduced with this compression.
void check_device(Compression compression, std::string_view device);

/// A parameter that can have a gradient. An optimizer lists each one once.
struct ParameterInfo {
  /// Identifies it within the process for as long as an optimizer holds it. Its address will do.
  uintptr_t key = 0;
  std::string name;
  size_t bytes = 0;
  /// Such as "float32 [2, 3]" and "cpu".
  std::string dtype_and_shape;
  std::string device;
  /// The index of the first parameter group that holds it.
  int group = 0;
};

struct OptimizerInfo {
  ReducerOptions options;
  /// The rest is only compared between the ranks.
  std::string class_name;
  std::string compression_name;
  bool is_sharded = false;
};

class OptimizerRegistry;

/// An optimizer on a process set of several ranks. It has a reducer for its current list of parameters, and
/// does nothing while it has none. Thread-safe, by the rules of TrainingLock.
class RegisteredOptimizer : public std::enable_shared_from_this<RegisteredOptimizer> {
 public:
  /// It must be held by a shared_ptr. This rank must be a member of `set`.
  RegisteredOptimizer(std::shared_ptr<OptimizerRegistry> registry, int set, OptimizerInfo info);

  /// All members call it together, at first and whenever the parameters have changed. It throws on all of
  /// them unless their options and parameters match. Parameters that stay keep the state of their gradients.
  void connect(std::span<const ParameterInfo> parameters, std::unique_ptr<Gradients> gradients);
  /// Likewise, for an adapter that brings its own description of what the ranks must have alike.
  void connect(std::span<const ParameterInfo> parameters, std::unique_ptr<Gradients> gradients,
               std::vector<Term> terms);
  /// Removes the hooks, and hands shared parameters back to older optimizers. The registry keeps a connected
  /// optimizer alive until this is called. A finalizer may call it.
  void close();

  // Autograd's hooks call these three. GradientReducer describes them.

  bool needs_preparation(size_t parameter);
  void before_accumulation(size_t parameter);
  void on_ready(size_t parameter);

  // These four never wait, so a signal handler may call them.

  /// While it is false, passes only accumulate.
  void set_syncing(bool is_syncing);
  void set_passes_per_step(int passes);
  void restart_pass_count();
  void on_zero_grad();

  /// Reduces the gradients that are still local. In a step, it then compares the replicas if that is due.
  void synchronize(TrainingPhase phase);
  /// Takes the place of that call in a step with a closure: call it each time the closure has returned, and
  /// `end_step_with_closure` when the step has.
  void synchronize_after_closure();
  void end_step_with_closure();
  /// Likewise, for an adapter that has found out itself which optimizers own parameters of this one.
  void synchronize(TrainingPhase phase, std::span<RegisteredOptimizer* const> co_owners);

  /// For checkpoints.
  Residuals& residuals() { return residuals_; }

 private:
  friend class OptimizerRegistry;

  void with_reducer(std::function<void(GradientReducer&)> action);
  void install(std::shared_ptr<GradientReducer> reducer, std::vector<uintptr_t> keys);
  static void tell_of_new_owners(const std::vector<std::shared_ptr<RegisteredOptimizer>>& others);
  void update_ownership();

  const std::shared_ptr<OptimizerRegistry> registry_;
  RoundScheduler& scheduler_;
  const OptimizerInfo info_;
  Residuals residuals_;

  // The scheduler's lock guards these.
  std::shared_ptr<GradientReducer> reducer_;
  std::vector<uintptr_t> keys_;
  std::vector<int64_t> co_owners_;
};

/// The optimizers of one runtime. It decides which of them reduces a shared parameter, and passes the end of
/// a backward pass on to each process set. Thread-safe.
class OptimizerRegistry {
 public:
  /// `runtime` must outlive the registry, which `blocking` may see to.
  OptimizerRegistry(Runtime& runtime, Blocking blocking, Warn warn)
      : runtime_(runtime), blocking_(std::move(blocking)), warn_(std::move(warn)) {}
  /// This one writes its warnings to the runtime's log.
  OptimizerRegistry(Runtime& runtime, Blocking blocking)
      : OptimizerRegistry(runtime, std::move(blocking),
                          [&runtime](const std::string& text) { runtime.options().warn(text); }) {}

  /// The outermost backward is about to begin. An adapter that guards every parameter need not call it.
  void before_pass();
  /// The outermost backward has ended. Returns when the gradients that are due have been reduced.
  void end_pass();
  /// Backward raised. A finalizer may call it.
  void abandon_pass();
  /// Call it before the runtime shuts down, so that the open optimizers get their last comparison too.
  void record_final_weights();
  /// Closes every optimizer.
  void close();

 private:
  friend class RegisteredOptimizer;
  using Optimizers = std::vector<std::shared_ptr<RegisteredOptimizer>>;

  struct Ownership {
    std::vector<size_t> owned;
    /// The ids of the reducers that own its other parameters.
    std::vector<int64_t> co_owners;

    bool operator==(const Ownership&) const = default;
  };

  struct Entry {
    std::shared_ptr<RegisteredOptimizer> optimizer;
    int64_t reducer_id = 0;
    std::vector<uintptr_t> keys;
    Ownership ownership;
  };

  RoundScheduler& scheduler_for(int set);
  std::vector<RoundScheduler*> schedulers();
  /// Removes the optimizer's entry, and adds `successor` as the newest if there is one. Returns the other
  /// optimizers whose ownership has changed.
  Optimizers replace(const RegisteredOptimizer& optimizer, std::optional<Entry> successor);
  Ownership ownership_of(const RegisteredOptimizer& optimizer);

  Runtime& runtime_;
  const Blocking blocking_;
  const Warn warn_;
  /// Guards the two tables. Its holder neither waits nor calls the adapter.
  std::mutex mutex_;
  /// By process set. A rank waits for one set at a time, so all ranks must take the sets in this order.
  std::map<int, RoundScheduler> schedulers_;
  /// The optimizer that was connected last comes first.
  std::vector<Entry> entries_;
};

}  // namespace hvd::core
