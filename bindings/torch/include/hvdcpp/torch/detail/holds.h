#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/RefcountedDeleter.h>

#include "hvdcpp/torch/detail/tensors.h"

namespace hvd::detail {

/// Keeps the memory of an asynchronous call from being freed. Keeping the tensors is not enough: `set_data`
/// and `set_` give a tensor another storage, and `resize_` gives a storage other memory.
class Holds {
 public:
  Holds(const Call& call, const Tensors& tensors) {
    if (call.collective.is_awaited_at_once) return;
    for (const at::Tensor& tensor : tensors) {
      if (tensor.numel() == 0) continue;
      const c10::Storage& storage = tensor.storage();
      // Other allocators know their memory by its deleter, as CUDA's does in record_stream.
      const bool can_share = storage.resizable() && storage.allocator() == c10::GetCPUAllocator();
      held_.push_back({tensor, tensor.data_ptr(), storage, storage.data(),
                       can_share ? c10::newStorageImplFromRefcountedDataPtr(storage) : c10::Storage()});
    }
  }

  /// Throws if memory was freed nevertheless, or if a result went into memory that no tensor has any more.
  void check(const Operation& done, bool is_in_place) const {
    if (done.was_seen_done()) return;
    for (const Held& held : held_) {
      const bool was_resized = held.storage.data() != held.start;
      if (was_resized && !held.second_owner) {
        throw InvalidArgumentError(c10::str(
            "a tensor was resized while a collective was using it, so the result is undefined.", kAdvice));
      }
      if (!is_in_place || held.tensor.data_ptr() == held.address) continue;
      const std::string message = c10::str(
          "a tensor got other memory while a collective was writing to it, and lacks the result.", kAdvice);
      if (was_resized || (held.storage.use_count() == 1 && held.storage.resizable())) {
        throw InvalidArgumentError(message);
      }
      TORCH_WARN(message);
    }
  }

 private:
  static constexpr const char* kAdvice = " Leave a tensor alone until wait() has returned.";

  struct Held {
    at::Tensor tensor;
    const void* address;
    c10::Storage storage;
    const void* start;
    c10::Storage second_owner;
  };

  std::vector<Held> held_;
};

}  // namespace hvd::detail
