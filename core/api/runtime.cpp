#include "core/api/boundary.h"
#include "ops/cpu/checksum.h"

namespace hvd::c_abi {

using api::current_failure;
using core::ErrorCode;
using core::fail;

namespace {

core::Launch launch_for(const Start& start) {
  if (start.comm != nullptr && start.ranks.count > 0) {
    fail(ErrorCode::kInvalidArgument, "Options has both comm and ranks. Set only one of them.");
  }
  auto launch = core::Launch::from_environment();
  launch.subset = {start.ranks.begin(), start.ranks.end()};
  if (start.comm != nullptr) launch.comm = *start.comm;
  return launch;
}

core::Check interrupt_for(const Start& start) {
  if (start.interrupt == nullptr) return {};
  return [start] {
    if (Thrown thrown = start.interrupt(start.context)) throw api::Interrupted{{thrown}};
  };
}

std::vector<int> checked_members(const Runtime& runtime, List<int32_t> ranks, const char* call) {
  const std::span listed(ranks.items, ranks.count);
  const int size = runtime.inner->placement().size;
  const bool is_in_job = std::ranges::all_of(listed, [&](int rank) { return rank >= 0 && rank < size; });
  if (listed.empty() || !is_in_job || core::RankSet(listed).size() != std::ssize(listed)) {
    fail(ErrorCode::kInvalidArgument, call, ": the ranks are ", bracketed(listed),
         ". List one or more from 0 to ", size - 1, ", each once.");
  }
  return {ranks.begin(), ranks.end()};
}

}  // namespace

Failure* hvdcpp_start(const Start* given, Runtime** started, Placement* placement) noexcept try {
  const Start start = api::read_struct(given);
  auto runtime = std::make_unique<Runtime>();
  runtime->interrupt = interrupt_for(start);
  const core::Launch launch = launch_for(start);
  runtime->inner =
      std::make_unique<core::Runtime>(launch, api::options_for(start, launch), runtime->interrupt);
  // Python's init() does the same, so that ranks of both languages can share a job.
  runtime->inner->agree("init()", {{"the number of process sets", cat(start.process_set_count)}},
                        core::kGlobalSet, runtime->interrupt);
  runtime->optimizers = std::make_shared<core::OptimizerRegistry>(
      *runtime->inner, core::Blocking{.interrupt = runtime->interrupt});
  const core::Placement& own = runtime->inner->placement();
  *placement = {own.rank, own.size, own.local_rank, own.local_size, own.cross_rank, own.cross_size};
  *started = runtime.release();
  return nullptr;
} catch (...) {
  return current_failure(nullptr);
}

void hvdcpp_shutdown(Runtime* runtime) noexcept try {
  runtime->optimizers->record_final_weights();
  runtime->inner->shutdown();
} catch (const std::exception& error) {
  runtime->inner->options().warn(cat("could not leave the job in order: ", error.what()));
}

void hvdcpp_free_runtime(Runtime* runtime) noexcept { delete runtime; }

Failure* hvdcpp_barrier(Runtime* runtime, int32_t set) noexcept try {
  runtime->inner->barrier(set, runtime->interrupt);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_join(Runtime* runtime, int32_t gpu, int32_t* last_rank) noexcept try {
  runtime->inner->streams().prefer_gpu(gpu);
  *last_rank = runtime->inner->join(runtime->interrupt);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_agree(Runtime* runtime, Text topic, List<Term> terms) noexcept try {
  runtime->inner->agree(api::to_string(topic), api::to_core(terms), core::kGlobalSet, runtime->interrupt);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_add_process_set(Runtime* runtime, List<int32_t> ranks, int32_t* set) noexcept try {
  *set = runtime->inner->add_process_set(core::RankSet(checked_members(*runtime, ranks, "add_process_set")),
                                         runtime->interrupt);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_remove_process_set(Runtime* runtime, int32_t set) noexcept try {
  runtime->inner->remove_process_set(set, runtime->interrupt);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_add_group(Runtime* runtime, Text key, List<int32_t> ranks, double time_limit,
                          int32_t* set) noexcept try {
  *set = runtime->inner->add_group(api::to_string(key), checked_members(*runtime, ranks, "add_group"),
                                   api::to_limit(time_limit, "add_group"), runtime->interrupt);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_remove_group(Runtime* runtime, int32_t set) noexcept try {
  runtime->inner->remove_group(set);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_start_timeline(Runtime* runtime, Text path, bool mark_cycles) noexcept try {
  runtime->inner->start_timeline(api::to_string(path), mark_cycles);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

Failure* hvdcpp_stop_timeline(Runtime* runtime) noexcept try {
  runtime->inner->stop_timeline();
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

bool hvdcpp_checks_unwrapped_weights(Runtime* runtime) noexcept try {
  return runtime->inner->checks_unwrapped_weights();
} catch (...) {  // The application's `current_stream` has thrown.
  return false;
}

Failure* hvdcpp_compare_unwrapped_weight(Runtime* runtime, Text key, Text name, const Tensor* weight) noexcept
    try {
  core::Runtime& inner = *runtime->inner;
  // The caller counts passes and updates, and misses the steps in which its rank did not use this weight. A
  // program that all-reduces its gradients by hand shows by its collectives which step it is in.
  const core::UnwrappedWeights weights{cat(api::to_string(key), " ", inner.progress()), api::to_string(name),
                                       ops::cpu::checksum(api::to_core(*weight))};
  const std::string warning =
      inner.unwrapped_check().compare(weights, core::UnwrappedCheck::patience(inner.options()));
  if (!warning.empty()) inner.options().warn(warning);
  return nullptr;
} catch (...) {
  return current_failure(runtime);
}

}  // namespace hvd::c_abi
