#include "core/monitor/monitor.h"

#include "core/engine/pending_operations.h"

namespace hvd::core {

Monitor::Monitor(Transport& transport, const Options& options, WithPending with_pending,
                 std::function<void()> on_posted)
    : transport_(transport),
      rank_(transport.placement().rank),
      reports_(options.report),
      with_pending_(std::move(with_pending)),
      on_posted_(std::move(on_posted)),
      watchdog_(rank_, options, surroundings()),
      timeline_(rank_, transport.placement().size, options,
                [this](int to, std::string text) { post(Note::Topic::kTimeline, to, std::move(text)); }) {
  transport_.set_listener([this](const Note& note) {
    note.topic == Note::Topic::kWatchdog ? watchdog_.hear(note) : timeline_.hear(note);
    send_notes();
  });
}

Watchdog::Surroundings Monitor::surroundings() {
  return {.post = [this](int to, std::string text) { post(Note::Topic::kWatchdog, to, std::move(text)); },
          .standing =
              [this](const Key& key) {
                Standing standing;
                with_pending_([&](PendingOperations& pending) { standing = pending.standing(key); });
                return standing;
              },
          .present =
              [this] {
                RankSet present;
                with_pending_([&](PendingOperations& pending) { present = pending.sets().present(); });
                return present;
              },
          .hidden_among = [this](const RankSet& silent) { return transport_.hidden_among(silent); }};
}

void Monitor::post(Note::Topic topic, int to, std::string text) {
  {
    const std::scoped_lock lock(outbox_mutex_);
    outbox_.push_back({topic, rank_, to, std::move(text)});
    has_notes_ = true;
  }
  on_posted_();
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
  if (reports_ && !has_failed && moves_tensors((*own)->key.request->kind))
    usage_.add_transfer(operations, began);
  if (!timeline_.is_on()) return;
  timeline_.record(operations, began, has_failed);
  send_notes();
}

void Monitor::check() {
  timeline_.flush();
  const Duration elapsed = watchdog_.advance(Clock::now());
  std::optional<Overdue> overdue;
  with_pending_([&](PendingOperations& pending) {
    overdue = pending.age(elapsed, std::exchange(has_progressed_, false));
  });
  const std::optional<Error> verdict = watchdog_.review(overdue);
  send_notes();
  if (verdict) throw Error(*verdict);
}

void Monitor::close() {
  transport_.set_listener(nullptr);
  if (!timeline_.is_on()) return;
  std::vector<Handle> open;
  with_pending_([&](PendingOperations& pending) { open = pending.open_operations(); });
  timeline_.record(open, Clock::now(), /*has_failed=*/true);
  timeline_.flush();
}

}  // namespace hvd::core
