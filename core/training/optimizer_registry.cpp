#include "core/training/optimizer_registry.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace hvd::core {
namespace {

std::vector<Term> terms_for(const OptimizerInfo& info, std::span<const ParameterInfo> parameters) {
  std::vector<Term> terms{{"the optimizer's class", info.class_name},
                          {"compression", info.compression_name},
                          {"backward_passes_per_step", cat(info.options.passes_per_step)},
                          {"sparse_as_dense", info.options.sparse_as_dense ? "true" : "false"},
                          {"shard", info.is_sharded ? "true" : "false"}};
  for (size_t i = 0; i < parameters.size(); ++i) {
    const ParameterInfo& parameter = parameters[i];
    terms.push_back({cat("parameter ", i), cat("'", parameter.name, "' ", parameter.dtype_and_shape, " on ",
                                               parameter.device, ", in group ", parameter.group)});
  }
  return terms;
}

/// Throws on all members unless they pass the same. Returns an id for the new reducer.
int64_t agree_on_optimizer(const TrainingContext& context, const ReducerOptions& options,
                           std::vector<Term> terms) {
  // These come first, where they line up even if the models differ in length.
  terms.insert(terms.begin(), {{"op", std::string(name_of(options.op))},
                               {"gradient_predivide_factor", cat(options.predivide)}});
  int64_t id = 0;
  context.blocking.run([&] {
    id = context.runtime.agree("DistributedOptimizer", std::move(terms), context.set,
                               context.blocking.interrupt);
  });
  return id;
}

/// The position of each of `keys` in `old_keys`, or -1.
std::vector<int64_t> previous_positions(std::span<const uintptr_t> keys,
                                        std::span<const uintptr_t> old_keys) {
  std::unordered_map<uintptr_t, int64_t> positions;
  for (size_t i = 0; i < old_keys.size(); ++i) positions.emplace(old_keys[i], i);
  std::vector<int64_t> previous;
  for (const uintptr_t key : keys) previous.push_back(positions.try_emplace(key, -1).first->second);
  return previous;
}

}  // namespace

void check_options(const ReducerOptions& options) {
  const auto refuse = [](const auto&... reason) {
    fail(ErrorCode::kInvalidArgument, "DistributedOptimizer: ", reason...);
  };
  if (options.op >= ReduceOp::kBitAnd && options.op <= ReduceOp::kBitXor) {
    refuse(name_of(options.op), " is for integers, and cannot reduce gradients. Use Average or Sum.");
  }
  if (options.predivide != 1.0 && options.op != ReduceOp::kAverage) {
    refuse("gradient_predivide_factor is not supported with op != Average. Leave it at 1.");
  }
  if (!std::isfinite(options.predivide) || options.predivide <= 0) {
    refuse("gradient_predivide_factor is ", options.predivide, ". Pass a number above 0.");
  }
  if (options.compression == Compression::kInt8 && options.op != ReduceOp::kAverage &&
      options.op != ReduceOp::kSum) {
    refuse("int8 compression works with Average and Sum, not with ", name_of(options.op),
           ". Leave the compression out, or use fp16 or bf16.");
  }
  if (options.passes_per_step < 1) {
    refuse("backward_passes_per_step is ", options.passes_per_step, ". Pass a whole number, 1 or more.");
  }
}

void check_device(Compression compression, std::string_view device) {
  if (compression != Compression::kInt8 || device != "cuda") return;
  fail(ErrorCode::kInvalidArgument,
       "DistributedOptimizer: int8 compression is for CPU tensors, and NCCL cannot use it. Use fp16 or bf16 "
       "for CUDA parameters.");
}

RegisteredOptimizer::RegisteredOptimizer(std::shared_ptr<OptimizerRegistry> registry, int set,
                                         OptimizerInfo info)
    : registry_(std::move(registry)), scheduler_(registry_->scheduler_for(set)), info_(std::move(info)) {}

void RegisteredOptimizer::connect(std::span<const ParameterInfo> parameters,
                                  std::unique_ptr<Gradients> gradients) {
  connect(parameters, std::move(gradients), terms_for(info_, parameters));
}

void RegisteredOptimizer::connect(std::span<const ParameterInfo> parameters,
                                  std::unique_ptr<Gradients> gradients, std::vector<Term> terms) {
  std::vector<uintptr_t> keys;
  std::vector<std::string> names;
  std::vector<size_t> sizes;
  for (const ParameterInfo& parameter : parameters) {
    keys.push_back(parameter.key);
    names.push_back(parameter.name);
    sizes.push_back(parameter.bytes);
  }
  const int64_t id = agree_on_optimizer(scheduler_.context(), info_.options, std::move(terms));
  for (const ParameterInfo& parameter : parameters) check_device(info_.options.compression, parameter.device);
  auto reducer = std::make_shared<GradientReducer>(scheduler_.context(), id, std::move(names), sizes,
                                                   info_.options, std::move(gradients));
  if (info_.options.compression == Compression::kInt8) reducer->use_residuals(residuals_.keep_only(keys));
  if (const auto guard = scheduler_.lock().lock_unless_busy())
    return install(std::move(reducer), std::move(keys));
  // Another thread is training on this set, which must not stop this one from wrapping an optimizer.
  scheduler_.lock().run_or_defer(
      [self = shared_from_this(), reducer, keys] { self->install(reducer, keys); });
}

/// Needs the lock.
void RegisteredOptimizer::install(std::shared_ptr<GradientReducer> reducer, std::vector<uintptr_t> keys) {
  const int64_t id = reducer->id();
  if (reducer_) {
    reducer->inherit(*reducer_, previous_positions(keys, keys_));
    scheduler_.remove(*reducer_);
  }
  scheduler_.add(*reducer);
  const std::shared_ptr<GradientReducer> old = std::exchange(reducer_, std::move(reducer));
  keys_ = keys;
  // Adasum combines updates and leaves the gradients local, so such an optimizer claims no parameter.
  if (info_.options.op == ReduceOp::kAdasum) keys.clear();
  tell_of_new_owners(registry_->replace(*this, {{shared_from_this(), id, std::move(keys), {}}}));

  // The old hooks go last: that action is deferred until this call lets go of the lock.
  if (old) scheduler_.lock().run_or_defer([old] { old->set_owned({}); });
  try {
    update_ownership();
  } catch (...) {
    close();
    throw;
  }
}

void RegisteredOptimizer::close() {
  const auto self = shared_from_this();
  tell_of_new_owners(registry_->replace(*this, std::nullopt));
  with_reducer([this](GradientReducer& reducer) {
    // A deferred `install` may have entered this optimizer again since.
    tell_of_new_owners(registry_->replace(*this, std::nullopt));
    reducer.replicas().record_final_weights();
    scheduler_.remove(reducer);
    std::exchange(reducer_, nullptr)->set_owned({});
  });
}

void RegisteredOptimizer::tell_of_new_owners(
    const std::vector<std::shared_ptr<RegisteredOptimizer>>& others) {
  for (const auto& other : others)
    other->with_reducer([other](GradientReducer&) { other->update_ownership(); });
}

void RegisteredOptimizer::update_ownership() {
  OptimizerRegistry::Ownership ownership = registry_->ownership_of(*this);
  co_owners_ = std::move(ownership.co_owners);
  reducer_->set_owned(ownership.owned);
}

void RegisteredOptimizer::with_reducer(std::function<void(GradientReducer&)> action) {
  scheduler_.lock().run_or_defer([self = shared_from_this(), action = std::move(action)] {
    if (self->reducer_) action(*self->reducer_);
  });
}

bool RegisteredOptimizer::needs_preparation(size_t parameter) {
  // autograd.grad() asks this too, and may run beside training. Only an accumulation must be refused then.
  const auto guard = scheduler_.lock().lock_unless_busy();
  return !guard || (reducer_ && reducer_->needs_preparation(parameter));
}

void RegisteredOptimizer::before_accumulation(size_t parameter) {
  const auto guard = scheduler_.lock().lock();
  if (reducer_) reducer_->before_accumulation(parameter);
}

void RegisteredOptimizer::on_ready(size_t parameter) {
  const auto guard = scheduler_.lock().lock();
  if (!reducer_) return;
  scheduler_.on_report();
  reducer_->on_ready(parameter);
}

void RegisteredOptimizer::set_syncing(bool is_syncing) {
  with_reducer([is_syncing](GradientReducer& reducer) { reducer.passes().set_syncing(is_syncing); });
}

void RegisteredOptimizer::set_passes_per_step(int passes) {
  with_reducer([passes](GradientReducer& reducer) { reducer.passes().set_passes_per_step(passes); });
}

void RegisteredOptimizer::restart_pass_count() {
  with_reducer([](GradientReducer& reducer) { reducer.passes().restart_count(); });
}

void RegisteredOptimizer::on_zero_grad() { with_reducer(&GradientReducer::on_zero_grad); }

void RegisteredOptimizer::synchronize(TrainingPhase phase) {
  const auto guard = scheduler_.lock().lock(TrainingLock::State::kCollective);
  if (reducer_) scheduler_.synchronize(phase, *reducer_, co_owners_);
}

void RegisteredOptimizer::synchronize_after_closure() {
  const auto guard = scheduler_.lock().lock(TrainingLock::State::kCollective);
  if (reducer_) scheduler_.synchronize(TrainingPhase::kStep, *reducer_, co_owners_, /*in_closure=*/true);
}

void RegisteredOptimizer::end_step_with_closure() {
  const auto guard = scheduler_.lock().lock(TrainingLock::State::kCollective);
  if (reducer_) reducer_->replicas().after_closures();
}

void RegisteredOptimizer::synchronize(TrainingPhase phase, std::span<RegisteredOptimizer* const> co_owners) {
  const auto guard = scheduler_.lock().lock(TrainingLock::State::kCollective);
  std::vector<int64_t> ids;
  for (const RegisteredOptimizer* other : co_owners) {
    if (&other->scheduler_ == &scheduler_ && other->reducer_) ids.push_back(other->reducer_->id());
  }
  if (reducer_) scheduler_.synchronize(phase, *reducer_, ids);
}

RoundScheduler& OptimizerRegistry::scheduler_for(int set) {
  const std::scoped_lock lock(mutex_);
  return schedulers_.try_emplace(set, runtime_, blocking_, warn_, set).first->second;
}

std::vector<RoundScheduler*> OptimizerRegistry::schedulers() {
  const std::scoped_lock lock(mutex_);
  std::vector<RoundScheduler*> all;
  all.reserve(schedulers_.size());
  for (auto& [set, scheduler] : schedulers_) all.push_back(&scheduler);
  return all;
}

void OptimizerRegistry::before_pass() {
  for (RoundScheduler* scheduler : schedulers()) scheduler->before_pass();
}

void OptimizerRegistry::end_pass() {
  for (RoundScheduler* scheduler : schedulers()) scheduler->end_pass();
}

void OptimizerRegistry::abandon_pass() {
  for (RoundScheduler* scheduler : schedulers()) scheduler->abandon_pass();
}

void OptimizerRegistry::record_final_weights() {
  if (!runtime_.is_running()) return;
  std::unique_lock lock(mutex_);
  const std::vector<Entry> entries = entries_;
  lock.unlock();
  for (const Entry& entry : entries) {
    RegisteredOptimizer& optimizer = *entry.optimizer;
    const auto guard = optimizer.scheduler_.lock().lock_unless_busy();
    if (guard && optimizer.reducer_ && optimizer.reducer_->replicas().is_training_thread()) {
      optimizer.reducer_->replicas().record_final_weights();
    }
  }
}

void OptimizerRegistry::close() {
  std::unique_lock lock(mutex_);
  const std::vector<Entry> entries = std::exchange(entries_, {});
  lock.unlock();
  for (const Entry& entry : entries) entry.optimizer->close();
}

/// A parameter that several optimizers hold is reduced once, by the one that was connected last.
OptimizerRegistry::Optimizers OptimizerRegistry::replace(const RegisteredOptimizer& optimizer,
                                                         std::optional<Entry> successor) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.optimizer.get() == &optimizer; });
  if (successor) entries_.insert(entries_.begin(), std::move(*successor));

  std::unordered_map<uintptr_t, int64_t> owners;
  Optimizers changed;
  for (Entry& entry : entries_) {
    Ownership ownership;
    for (size_t i = 0; i < entry.keys.size(); ++i) {
      const int64_t owner = owners.try_emplace(entry.keys[i], entry.reducer_id).first->second;
      if (owner == entry.reducer_id) {
        ownership.owned.push_back(i);
      } else if (std::ranges::count(ownership.co_owners, owner) == 0) {
        ownership.co_owners.push_back(owner);
      }
    }
    if (ownership != entry.ownership && entry.optimizer.get() != &optimizer)
      changed.push_back(entry.optimizer);
    entry.ownership = std::move(ownership);
  }
  return changed;
}

OptimizerRegistry::Ownership OptimizerRegistry::ownership_of(const RegisteredOptimizer& optimizer) {
  const std::scoped_lock lock(mutex_);
  const auto entry =
      std::ranges::find(entries_, &optimizer, [](const Entry& e) { return e.optimizer.get(); });
  return entry == entries_.end() ? Ownership() : entry->ownership;
}

}  // namespace hvd::core
