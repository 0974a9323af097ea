#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/negotiation/request.h"

namespace hvd::ops {
class Residual;
}

namespace hvd::core {

struct StreamEvents;

/// A request of this rank, with its data and its outcome.
///
/// The submitter keeps the tensors' memory alive until `is_done` or, on a GPU, while `uses_tensors`. Once it
/// is done, the results are the submitter's.
struct Operation {
  enum class State : uint8_t {
    kPending,
    kDetached,  ///< Will take part like a rank in join(), and touch no tensor.
    kRunning,
    kDone,
  };

  /// Bytes of an output that an earlier operation reduces, and that this one therefore leaves as they are.
  struct Skipped {
    size_t index;
    size_t offset;
    size_t size;
  };

  /// A run of elements of an input or an output, in row-major order.
  struct Part {
    size_t tensor = 0;
    int64_t offset = 0;
    int64_t count = 0;
  };

  // The submitter sets these, and they are read-only once the operation is queued.

  Key key;
  std::vector<Tensor> inputs;
  /// Empty if it works in place, or allocates its results.
  std::vector<Tensor> outputs;
  /// It neither changes its inputs nor has a result: a send, or a reduce on a rank that is not the root.
  bool only_reads = false;
  /// Of an alltoall or a scatter: the rows for each member. Of a broadcast: the tensors from each.
  std::vector<int64_t> splits;
  /// Of a flat collective that does not keep the shape: for each tensor of the request, what goes to each
  /// member and what comes from each.
  std::vector<Part> sent;
  std::vector<Part> received;
  /// Zero for none.
  Duration time_limit{};
  /// As in Collective.
  std::vector<std::string> labels;
  std::vector<std::shared_ptr<ops::Residual>> residuals;
  /// Null unless it has CUDA tensors.
  std::shared_ptr<StreamEvents> events;
  /// Whether the caller goes on with other work, and may touch the tensors by mistake.
  bool is_asynchronous = false;
  /// Whether the caller waits for it at once, so that no other thread detaches it.
  bool is_blocking = false;
  /// What `inputs` point to, if they were copied at submission.
  std::vector<ops::OwnedTensor> input_copies;
  std::vector<Skipped> skipped;

  // The driver sets these, and the submitter may read them once `is_done`.

  /// Of a kind that does not keep the shape, unless it has outputs.
  std::vector<ops::OwnedTensor> results;
  std::vector<int64_t> received_splits;
  /// As in Decision.
  int64_t value = 0;
  /// How many members were in join().
  int absent = 0;
  std::optional<Error> error;
  /// Why a result may not be what the caller meant. The submitter may have set it already. Bindings show it.
  std::string warning;

  /// These three are set only while the timeline or the report is on.
  std::optional<Clock::time_point> submitted;
  Clock::time_point began;
  int last_rank = -1;

  std::atomic<State> state{State::kPending};

  // The lock of PendingOperations guards the rest.

  /// Nobody needs the name any more, so it is free as soon as the operation is done.
  bool is_released = false;
  /// For the watchdog: how long it has been held up, and how many callers are in a long wait for it.
  Duration waited{};
  int waiters = 0;
  /// How much of the time limit it has used, once the watchdog has seen it.
  std::optional<Duration> age;
  std::vector<std::function<void()>> callbacks;

  bool is_done() const { return state.load(std::memory_order_acquire) == State::kDone; }
  const Tensor& output(size_t index) const { return outputs.empty() ? inputs[index] : outputs[index]; }
  size_t size_bytes() const {
    size_t size = 0;
    for (const Tensor& input : inputs) size += input.size_bytes();
    return size;
  }
};

using Handle = std::shared_ptr<Operation>;

/// For a request that moves no tensor.
inline Handle operation_for(Request request) {
  auto operation = std::make_shared<Operation>();
  operation->key.request = std::make_shared<const Request>(std::move(request));
  return operation;
}

}  // namespace hvd::core
