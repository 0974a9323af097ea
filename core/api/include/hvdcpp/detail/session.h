#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hvdcpp/detail/calls.h"
#include "hvdcpp/options.h"

namespace hvd::detail {

/// What a framework's adapter can tell the runtime.
struct Framework {
  CudaStream (*current_stream)(int gpu);
  bool (*is_helper_thread)();
  /// As Options::allocate_on_gpu. Null if the framework has no GPUs.
  std::shared_ptr<void> (*allocate_on_gpu)(size_t bytes, int gpu, CudaStream stream);
};

/// Owns the library's runtime. Every object that was made from the runtime shares this owner, so that the
/// application may destroy them in any order.
class Session : public std::enable_shared_from_this<Session> {
 public:
  explicit Session(Options options) : options_(std::move(options)) {
    const std::vector<c_abi::Setting> overrides = settings();
    const uintptr_t comm = options_.comm ? options_.comm->bits() : 0;
    const c_abi::Start start{.settings = list_of(overrides),
                             .ranks = list_of(options_.ranks),
                             .comm = options_.comm ? &comm : nullptr,
                             .process_set_count = options_.process_sets.size(),
                             .context = this,
                             .log = options_.log ? log : nullptr,
                             .interrupt = options_.interrupt ? interrupt : nullptr,
                             .current_stream = current_stream,
                             .is_helper_thread = is_helper_thread,
                             .allocate_on_gpu = allocate_on_gpu};
    check(c_abi::hvdcpp_start(&start, &runtime_, &placement_));
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { c_abi::hvdcpp_free_runtime(runtime_); }

  c_abi::Runtime* runtime() const { return runtime_; }
  const Options& options() const { return options_; }
  const c_abi::Placement& placement() const { return placement_; }

  ProcessSet add_process_set(std::vector<int> ranks) {
    std::sort(ranks.begin(), ranks.end());
    int32_t id = 0;
    check(c_abi::hvdcpp_add_process_set(runtime_, list_of(ranks), &id));
    return {weak_from_this(), id, /*is_group=*/false, std::move(ranks), placement_.rank};
  }

  ProcessSet add_group(std::string_view key, std::vector<int> ranks, Seconds time_limit) {
    int32_t id = 0;
    check(c_abi::hvdcpp_add_group(runtime_, list_of(key), list_of(ranks), time_limit.count(), &id));
    return {weak_from_this(), id, /*is_group=*/true, std::move(ranks), placement_.rank};
  }

  void remove_process_set(const ProcessSet& set) {
    if (set.is_group_) throw InvalidArgumentError("this set was made by add_group(). Call remove_group().");
    check(c_abi::hvdcpp_remove_process_set(runtime_, id_of(set)));
  }

  void remove_group(const ProcessSet& set) {
    if (!set.is_group_) {
      throw InvalidArgumentError("this set was made by add_process_set(). Call remove_process_set().");
    }
    check(c_abi::hvdcpp_remove_group(runtime_, id_of(set)));
  }

  int id_of(const std::optional<ProcessSet>& set) const {
    if (!set) return 0;
    if (set->session_.lock().get() == this) return set->id_;
    throw InvalidArgumentError("this process set belongs to another Runtime. Add it to this one.");
  }

  int size_in(const std::optional<ProcessSet>& set) const { return set ? set->size() : placement_.size; }
  int rank_in(const std::optional<ProcessSet>& set) const { return set ? set->rank() : placement_.rank; }

  /// `framework` must outlive this session, which keeps its address.
  void serve(const Framework& framework) { framework_ = &framework; }

  /// The one object that the framework's adapter keeps for this runtime, for as long as it is in use.
  template <class State>
  std::shared_ptr<State> adapter_state() {
    const std::scoped_lock lock(mutex_);
    auto state = std::static_pointer_cast<State>(adapter_state_.lock());
    if (!state) adapter_state_ = state = std::make_shared<State>(shared_from_this());
    return state;
  }

 private:
  /// The fields that are set. They travel by name, so that a later library can have more of them.
  std::vector<c_abi::Setting> settings() const {
    std::vector<c_abi::Setting> list;
    const auto add = [&]<class T>(const char* name, const std::optional<T>& value) {
      if (!value) return;
      if constexpr (std::is_same_v<T, std::string>) {
        list.push_back({name, 0, list_of(*value)});
      } else if constexpr (std::is_same_v<T, Seconds>) {
        list.push_back({name, value->count(), {}});
      } else {
        list.push_back({name, static_cast<double>(static_cast<int64_t>(*value)), {}});
      }
    };
    // Start of what tools/settings.py writes.
    add("backend", options_.backend);
    add("fusion_threshold", options_.fusion_threshold);
    add("cache_capacity", options_.cache_capacity);
    add("reduce_threads", options_.reduce_threads);
    add("nccl_library", options_.nccl_library);
    add("start_timeout", options_.start_timeout);
    add("stall_warning", options_.stall_warning);
    add("stall_shutdown", options_.stall_shutdown);
    add("check_deadlock", options_.check_deadlock);
    add("replica_check", options_.replica_check);
    add("timeline", options_.timeline);
    add("log_level", options_.log_level);
    // End of what tools/settings.py writes.
    return list;
  }

  static Session& self(void* context) { return *static_cast<Session*>(context); }

  static void log(void* context, LogLevel level, c_abi::Text text) noexcept try {
    self(context).options_.log(level, {text.items, text.count});
  } catch (...) {  // The runtime's own thread has no caller to throw to.
  }

  static c_abi::Thrown interrupt(void* context) { return catching(self(context).options_.interrupt); }

  static c_abi::Thrown current_stream(void* context, int32_t gpu, CudaStream* stream) {
    return catching([&] {
      if (const auto& source = self(context).options_.current_stream) {
        *stream = source(gpu);
      } else if (const Framework* framework = self(context).framework_) {
        *stream = framework->current_stream(gpu);
      }
    });
  }

  static bool is_helper_thread(void* context) {
    const Framework* framework = self(context).framework_;
    return framework != nullptr && framework->is_helper_thread();
  }

  /// A block's owner is a std::shared_ptr<void>.
  static bool allocate_on_gpu(void* context, size_t size, int32_t gpu, CudaStream stream,
                              c_abi::Block* block) noexcept try {
    const auto& given = self(context).options_.allocate_on_gpu;
    const Framework* framework = self(context).framework_;
    if (!given && (framework == nullptr || framework->allocate_on_gpu == nullptr)) return false;
    auto memory = given ? given(size, gpu, stream) : framework->allocate_on_gpu(size, gpu, stream);
    if (!memory) return true;
    *block = {memory.get(), new std::shared_ptr<void>(memory),
              [](void* owner) { delete static_cast<std::shared_ptr<void>*>(owner); }};
    return true;
  } catch (...) {
    return true;
  }

  const Options options_;
  std::atomic<const Framework*> framework_ = nullptr;
  std::mutex mutex_;
  std::weak_ptr<void> adapter_state_;
  c_abi::Placement placement_;
  c_abi::Runtime* runtime_ = nullptr;
};

}  // namespace hvd::detail
