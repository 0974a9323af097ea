#include "core/engine/coordinator.h"

namespace hvd::core {

Coordinator::Coordinator(std::unique_ptr<Transport> transport, Options options)
    : transport_(std::move(transport)),
      placement_(transport_->placement()),
      options_(std::move(options)),
      streams_(options_, placement_.local_rank),
      pending_(placement_.rank, placement_.size),
      deadlock_check_(pending_, transport_->waiter().doorbell(), options_),
      seat_(transport_->waiter().doorbell()),
      driver_(*transport_, pending_, seat_, streams_, options_),
      background_(*transport_, pending_, seat_, driver_) {
  transport_->set_shutdown([this] { shutdown(); });
}

template <class Make>
Handle Coordinator::admit(int set, const Make& make) {
  deadlock_check_.on_call();
  return pending_.admit(set, [&](const ProcessSet& members) {
    Handle operation = make(members);
    if (monitor().is_timing()) operation->submitted = Clock::now();
    return operation;
  });
}

Handle Coordinator::submit(Collective&& collective, Schedule schedule) {
  std::shared_ptr<StreamEvents> events =
      streams_.make_events(collective.inputs, collective.outputs, collective.stream);
  Handle operation = admit(collective.set, [&](const ProcessSet& set) {
    // With one rank, a collective is done before this function returns.
    const bool is_asynchronous = (schedule == Schedule::kNow || schedule == Schedule::kSoon) &&
                                 !collective.flat &&
                                 (placement_.size > 1 || is_point_to_point(collective.kind));
    const bool copies = is_asynchronous && copies_inputs(collective);
    Handle prepared = prepare(std::move(collective), set, placement_.rank);
    prepared->events = std::move(events);
    prepared->is_asynchronous = is_asynchronous;
    prepared->is_blocking = schedule == Schedule::kOnWait;
    if (!prepared->key.request->flat) pending_.check_memory(*prepared);
    if (copies) copy_inputs(*prepared);
    return prepared;
  });
  if (schedule != Schedule::kOnWait) start(*operation, schedule);
  return operation;
}

Handle Coordinator::submit(Request request, Duration time_limit) {
  return admit(request.set, [&](const ProcessSet& /*set*/) {
    Handle operation = operation_for(std::move(request));
    operation->time_limit = time_limit;
    operation->is_blocking = true;
    return operation;
  });
}

void Coordinator::leave_group(int set) {
  pending_.leave_group(set);
  placement_.size == 1 ? drive_alone() : background_.wake();
}

void Coordinator::start(Operation& operation, Schedule schedule) {
  if (placement_.size == 1) {
    is_point_to_point(operation.key.request->kind) ? drive_alone() : wait(operation, {});
  } else if (schedule == Schedule::kOnSpareCore && !operation.events) {
    background_.wake_when_idle();
  } else if (schedule == Schedule::kSoon) {
    background_.wake_soon();
  } else {
    background_.wake();  // A transfer of CUDA tensors takes no core.
  }
}

/// A job of one rank has no background thread, and its send to itself has to stay open until it is received.
void Coordinator::drive_alone() {
  while (pending_.has_announcements()) {
    if (seat_.try_take()) {
      driver_.run_until_idle();
      background_.take_over();
    } else {
      background_.wake();
      std::this_thread::yield();
    }
  }
}

bool Coordinator::wait_for(const Operation& operation, Duration timeout, const Check& interrupt) {
  if (operation.is_done()) return true;
  deadlock_check_.on_call();
  placement_.size == 1 ? drive_alone() : background_.wake();
  for (const auto start = Clock::now();;) {
    seat_.stand_by(operation, std::min<Duration>(timeout - (Clock::now() - start), kCheckInterval));
    if (operation.is_done()) return true;
    if (Clock::now() - start >= timeout) return false;
    if (interrupt) interrupt();
  }
}

void Coordinator::wait(Operation& operation, const Check& interrupt) {
  std::optional<DeadlockCheck::LongWait> long_wait;
  while (!operation.is_done()) {
    if (seat_.take_for(operation, kCheckInterval)) drive_for(operation, interrupt, long_wait.has_value());
    if (operation.is_done()) return;
    if (!long_wait) long_wait.emplace(deadlock_check_, operation);
    if (interrupt) interrupt();
    long_wait->announce_if_due();
  }
}

void Coordinator::drive_for(Operation& operation, const Check& interrupt, bool has_spun) {
  background_.on_caller_driving();
  try {
    driver_.run_for(operation, interrupt, has_spun);
  } catch (...) {
    background_.take_over();
    throw;
  }
  background_.take_over();
}

void Coordinator::shutdown() {
  std::call_once(shut_down_, [&] {
    if (const Handle departure = driver_.shutdown().begin()) wait(*departure, {});
    background_.join();
  });
}

}  // namespace hvd::core
