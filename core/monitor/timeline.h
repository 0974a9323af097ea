#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <span>

#include "core/engine/operation.h"
#include "core/monitor/clock_offset.h"
#include "core/monitor/trace_file.h"
#include "core/options.h"
#include "core/transport/note.h"

namespace hvd::core {

/// Records each rank's operations and sends them to rank 0, which writes one trace. Thread-safe.
/// Rank 0 decides when a trace starts and ends, so no call here is collective.
class Timeline {
 public:
  /// The longest that a span is held back, as long as `flush` is called.
  static constexpr Duration kFlushInterval = std::chrono::milliseconds(20);

  Timeline(int rank, int size, Options options, PostNote post);

  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }
  bool has_unflushed() const { return has_unflushed_.load(std::memory_order_relaxed); }

  void start(const std::string& path, bool marks_cycles);
  /// On rank 0, waits a moment for the last spans of the `present` ranks. Another thread must deliver notes.
  void stop(const RankSet& present);

  /// `operations` ran, or failed, together. Null ones are skipped.
  void record(std::span<const Handle> operations, Clock::time_point began, bool has_failed);
  void mark_cycle();
  void flush();
  void hear(const Note& note);

 private:
  enum class MessageType : uint8_t { kStart, kTime, kStop, kSpans, kLastSpans };

  Duration since_epoch(Clock::time_point time = Clock::now()) const {
    return time.time_since_epoch() + epoch_;
  }
  void flush_locked(MessageType type = MessageType::kSpans);
  void tell(int rank, MessageType type) const;
  void take_spans(int rank, wire::Reader& in);
  void keep(Span span);

  const int rank_;
  const int size_;
  const Options options_;
  const PostNote post_;
  const Duration epoch_;
  std::atomic<bool> is_on_ = false;
  std::atomic<bool> has_unflushed_ = false;

  std::mutex mutex_;
  Clock::time_point last_flush_;
  uint64_t groups_ = 0;

  // On rank 0.
  std::optional<TraceFile> file_;
  bool marks_cycles_ = false;
  std::vector<ClockOffset> offsets_;
  RankSet unfinished_;
  std::condition_variable finished_;

  // On the others.
  std::vector<Span> spans_;
  /// When rank 0 last told its time, by its clock and by this one.
  std::optional<std::pair<Duration, Duration>> last_told_;
  int round_trips_left_ = 0;
};

}  // namespace hvd::core
