#pragma once

#include <memory>
#include <mutex>

#include "ops/base/waiter.h"
#include "ops/cuda/allocator.h"
#include "ops/cuda/call_watch.h"
#include "ops/cuda/driver.h"
#include "ops/cuda/kernel_arguments.h"
#include "ops/tensor.h"

namespace hvd::ops::cuda {

class Event;

/// The submitter of the work that is being queued. An Allocation may take blocks of its stream.
struct Caller {
  Stream stream = nullptr;
  /// The point of that stream for which the first such block has made the work wait. Null without one.
  std::shared_ptr<const Event> awaited;
};

/// A GPU with the runtime's own stream, memory pool and kernels. It works in the device's primary context,
/// which it shares with the framework. Thread-safe.
class Gpu {
 public:
  /// Makes the context current on this thread, for as long as it lives. It also lets the thread call CUDA
  /// while the application captures a graph in another stream, which an event query would otherwise ruin.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    CallWatch::Call call_;
    bool pushed_;
    int capture_mode_ = kCaptureModeRelaxed;
  };

  /// `allocator` may be empty.
  Gpu(int index, Allocator allocator);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() { release(); }  // NOLINT(bugprone-exception-escape): with a context, the driver has loaded.

  int index() const { return index_; }
  Uuid uuid() const;
  /// Has the highest priority, and does not synchronise with the default stream.
  Stream stream() const { return stream_; }
  bool is_capturing(Stream stream) const;

  // These queue work on `stream()` and return.
  void launch(unsigned blocks, const ConvertArguments& arguments) const;
  void launch(unsigned blocks, const CopyArguments& arguments) const;
  void launch(unsigned blocks, const FillArguments& arguments) const;
  void copy(const std::byte* from, std::byte* to, size_t size) const;
  /// For a few KiB of host memory, which may be freed at once.
  void send(ConstBytes from, std::byte* to) const;

  // These block until `stream()` is idle. Only `drain` can be given up.
  void download(ConstBytes from, std::byte* to) const;
  void upload(const std::byte* from, Bytes to) const;
  void drain(const Check& check) const;

  bool is_idle() const;

  /// Only the driver calls this. `caller` must live while it makes an Allocation.
  void set_caller(Caller& caller) const { caller_ = &caller; }
  /// Whether an Allocation has spilled to host memory. That cannot be freed in stream order, so
  /// `free_spilled` drains first. Only the driver calls these.
  bool has_spilled() const { return !spilled_.empty(); }
  void free_spilled(const Check& check) const;

 private:
  friend class Allocation;
  friend class Event;

  void acquire();
  void release();
  CUevent_st* take_event() const;
  void put_back(CUevent_st* event) const;
  void launch(CUfunc_st* kernel, unsigned blocks, const void* arguments) const;

  int index_;
  const Allocator allocator_;
  /// Whether the framework may know the stream, which must then never be destroyed.
  mutable bool keeps_stream_ = false;
  mutable Caller* caller_ = nullptr;
  mutable std::vector<void*> spilled_;
  int device_ = 0;
  CUctx_st* context_ = nullptr;
  Stream stream_ = nullptr;
  CUmemPoolHandle_st* pool_ = nullptr;
  CUmod_st* module_ = nullptr;
  CUfunc_st* convert_integers_ = nullptr;
  CUfunc_st* convert_floats_ = nullptr;
  CUfunc_st* convert_doubles_ = nullptr;
  CUfunc_st* copy_strided_ = nullptr;
  CUfunc_st* fill_ = nullptr;
  mutable std::mutex events_mutex_;
  mutable std::vector<CUevent_st*> spare_events_;
};

using SharedGpu = std::shared_ptr<const Gpu>;

/// The point that a stream had reached when this was made. Thread-safe.
class Event {
 public:
  Event(SharedGpu gpu, Stream stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  /// Work that `stream` gets from now on starts after that point. Does not block.
  void hold_back(Stream stream) const;
  bool has_passed() const;

 private:
  SharedGpu gpu_;
  CUevent_st* event_ = nullptr;
};

}  // namespace hvd::ops::cuda
