#include "core/monitor/monitor.h"

#include "core/engine/device_queue.h"
#include "core/engine/pending_operations.h"

namespace hvd::core {
namespace {

/// A GPU that hangs holds up later calls on the host too. So if both waits began at about the same time, that
/// on the GPU is the cause.
bool is_more_urgent(const Overdue& on_gpu, const Overdue& on_host) {
  const auto is_past_limit = [](const Overdue& overdue) {
    return overdue.time_limit > Duration() && overdue.waited > overdue.time_limit;
  };
  if (is_past_limit(on_gpu) != is_past_limit(on_host)) return is_past_limit(on_gpu);
  return on_gpu.waited >= on_host.waited * 3 / 4;
}

}  // namespace

Monitor::Monitor(Transport& transport, PendingOperations& pending, DeviceQueue& on_gpu,
                 const Options& options)
    : transport_(transport),
      pending_(pending),
      on_gpu_(on_gpu),
      doorbell_(transport.waiter().doorbell()),
      rank_(transport.placement().rank),
      reports_(options.report),
      watchdog_(rank_, options, watchdog_callbacks()),
      timeline_(rank_, transport.placement().size, options,
                [this](int to, std::string text) { post(Note::Topic::kTimeline, to, std::move(text)); }),
      unwrapped_check_(rank_, transport.placement().size, [this](int to, std::string text) {
        post(Note::Topic::kUnwrappedCheck, to, std::move(text));
      }) {
  transport_.set_listener([this](const Note& note) {
    if (note.topic == Note::Topic::kWatchdog) watchdog_.hear(note);
    if (note.topic == Note::Topic::kUnwrappedCheck) unwrapped_check_.hear(note);
    if (note.topic == Note::Topic::kTimeline) timeline_.hear(note);
    send_notes();
  });
}

Watchdog::Callbacks Monitor::watchdog_callbacks() {
  return {.post = [this](int to, std::string text) { post(Note::Topic::kWatchdog, to, std::move(text)); },
          .status = [this](const Key& key) { return pending_.status_of(key); },
          .present = [this] { return pending_.present(); },
          .hidden_among = [this](const RankSet& silent) { return transport_.hidden_among(silent); },
          .is_gpu_behind = [this](const Key& key) { return on_gpu_.is_behind(key); }};
}

void Monitor::post(Note::Topic topic, int to, std::string text) {
  {
    const std::scoped_lock lock(outbox_mutex_);
    outbox_.push_back({topic, rank_, to, std::move(text)});
    has_notes_ = true;
  }
  doorbell_.ring();
}

void Monitor::send_notes() {
  if (!has_notes_) return;
  std::unique_lock lock(outbox_mutex_);
  has_notes_ = false;
  const std::vector<Note> notes = std::exchange(outbox_, {});
  lock.unlock();
  for (const Note& note : notes) transport_.send(note);
}

void Monitor::record(std::span<const Handle> operations, Clock::time_point began, bool has_failed) {
  const auto own = std::ranges::find_if(operations, [](const Handle& operation) { return bool{operation}; });
  if (own == operations.end()) return;
  // Nothing has failed for the user: the ranks only find out that they need a control round.
  if (has_failed && (*own)->key.request->name == kControlRound) return;
  if (reports_ && !has_failed && moves_tensors((*own)->key.request->kind))
    usage_.add_transfer(operations, began);
  if (!timeline_.is_on()) return;
  timeline_.record(operations, began, has_failed);
  send_notes();
}

void Monitor::check() {
  timeline_.flush();
  // The background thread gets here after each transfer, and a review visits all open operations.
  const Clock::time_point now = Clock::now();
  if (now < next_review_) return send_notes();
  next_review_ = now + kCheckInterval / 2;
  const Duration elapsed = watchdog_.advance(now);
  const bool has_progressed = progress() != progress_at_check_;
  progress_at_check_ = progress();
  std::optional<Overdue> overdue = pending_.age(elapsed, has_progressed);
  const std::optional<Overdue> queued = on_gpu_.age(elapsed);
  if (queued && (!overdue || is_more_urgent(*queued, *overdue))) overdue = queued;
  const std::optional<Error> verdict = watchdog_.review(overdue);
  send_notes();
  if (verdict) throw Error(*verdict);
}

void Monitor::close() {
  transport_.set_listener(nullptr);
  if (!timeline_.is_on()) return;
  timeline_.record(pending_.open_operations(), Clock::now(), /*has_failed=*/true);
  timeline_.flush();
}

}  // namespace hvd::core
