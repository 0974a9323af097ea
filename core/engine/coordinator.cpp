#include "core/engine/coordinator.h"

#include <algorithm>

#include "ops/base/thread.h"
#include "ops/cpu/solo_backend.h"

namespace hvd::core {
namespace {

using namespace std::chrono_literals;

constexpr Duration kCheckInterval = ops::Waiter::kCheckInterval;
/// How long a shutdown waits for a peer that has stopped in the middle of a transfer.
constexpr Duration kShutdownPatience = 1s;
/// An interrupt in the middle of a transfer ends the runtime, so it is heard only in one that is stuck.
constexpr int kChecksBeforeInterrupt = 10;
/// How long a caller is blocked before it says so: longer beside threads that might yet make their first
/// call.
constexpr Duration kBlockedAlone = 400ms;
constexpr Duration kBlockedInCompany = 10s;

Handle operation_for(Request request) {
  auto operation = std::make_shared<Operation>();
  operation->key.request = std::make_shared<const Request>(std::move(request));
  return operation;
}

}  // namespace

/// The driver's seat. Taking it needs the lock, which is released for as long as the seat is held.
class Coordinator::Driver {
 public:
  Driver(Coordinator& coordinator, std::unique_lock<std::mutex>& lock, const Check* interrupt)
      : self_(coordinator), lock_(lock) {
    self_.driver_ = std::this_thread::get_id();
    self_.interrupt_ = interrupt;
    self_.deferral_.reset();
    lock_.unlock();
    self_.waiter_.doorbell().attend();
  }
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  ~Driver() {
    ops::Doorbell& doorbell = self_.waiter_.doorbell();
    lock_.lock();
    doorbell.leave();
    // With nothing open, only a trace's notes can be news for this rank. Else the background thread sleeps
    // on.
    if (self_.pending_.open_count() > 0 && !self_.closed_) {
      const bool is_caller = self_.interrupt_ != nullptr;
      const bool needs_timer =
          !self_.background_checks_ || self_.transport_->sleep_limit(true) < kCheckInterval;
      if (self_.has_work() || (is_caller && needs_timer)) doorbell.summon();
    } else if (self_.monitor_.timeline().expects_notes() && !self_.closed_ && self_.has_work()) {
      doorbell.summon();
    }
    const bool owes_flush = self_.monitor_.timeline().has_unflushed() && !self_.background_checks_;
    if (self_.queued_ || owes_flush) doorbell.summon();
    self_.driver_ = {};
    self_.changed_.notify_all();
  }

 private:
  Coordinator& self_;
  std::unique_lock<std::mutex>& lock_;
};

/// A caller's wait that has become a long one. It makes the claim from which a deadlock is found, and repeats
/// it once.
class Coordinator::Vigil {
 public:
  Vigil(Coordinator& coordinator, Operation& operation) : self_(coordinator), operation_(operation) {
    const std::scoped_lock lock(self_.mutex_);
    self_.note_caller();
    ++operation_.waiters;
  }
  Vigil(const Vigil&) = delete;
  Vigil& operator=(const Vigil&) = delete;

  ~Vigil() {  // NOLINT(bugprone-exception-escape): a claim that stayed could end a healthy job.
    const std::scoped_lock lock(self_.mutex_);
    --operation_.waiters;
    if (!self_.pending_.claims_wait()) return;
    self_.pending_.withdraw_wait();
    self_.announce_soon();
  }

  void keep() {
    const Clock::time_point now = Clock::now();
    if (now < next_look_) return;
    next_look_ = now + kBlockedAlone;
    const auto may_claim = [&](const PendingOperations& pending) {
      return self_.sole_caller_ && !(has_repeated_ && pending.claims_wait());
    };
    if (!self_.options_.check_deadlock || !self_.with_pending(may_claim)) return;
    const auto& locate = self_.options_.application.locate;
    CallSite whereabouts = locate ? locate() : CallSite();
    if (whereabouts.has_company && now < since_ + kBlockedInCompany) return;
    self_.with_pending([&](PendingOperations& pending) {
      if (!may_claim(pending)) return;
      has_repeated_ = pending.claims_wait();
      pending.claim_wait(operation_, std::move(whereabouts.line));
      self_.queued_ = true;
    });
  }

 private:
  Coordinator& self_;
  Operation& operation_;
  const Clock::time_point since_ = Clock::now();
  Clock::time_point next_look_ = since_ + kBlockedAlone;
  bool has_repeated_ = false;
};

Coordinator::Coordinator(std::unique_ptr<Transport> transport, const Options& options)
    : transport_(std::move(transport)),
      placement_(transport_->placement()),
      options_(options),
      waiter_(transport_->waiter()),
      streams_(options.current_stream, placement_.local_rank),
      pending_(placement_.rank, placement_.size),
      device_(streams_, *transport_, options, [this] { check_in_transfer(); }),
      monitor_(
          *transport_, options, [this](const auto& use) { with_pending(use); }, [this] { announce_soon(); }) {
  waiter_.set_check([this] { check_in_transfer(); });
  if (placement_.size > 1)
    background_ = ops::start_thread("hvd-coordinator", [this] { run_in_background(); });
  transport_->set_shutdown([this] { shutdown(); });
}

void Coordinator::note_caller() {
  if (!sole_caller_ || *sole_caller_ == std::this_thread::get_id()) return;
  const auto& is_helper = options_.application.is_helper_thread;
  if (!is_helper || !is_helper()) sole_caller_.reset();
}

void Coordinator::enqueue(const Handle& operation) {
  if (monitor_.is_timing()) operation->submitted = Clock::now();
  note_caller();
  pending_.admit(operation);
  queued_ = true;
}

void Coordinator::announce_soon() {
  queued_ = true;
  waiter_.doorbell().ring();
}

bool Coordinator::needs_waking(const Operation& operation, Schedule schedule) {
  const bool defers = schedule == Schedule::kOnSpareCore && transport_->takes_compute_time() &&
                      (deferral_ || pending_.open_count() == 1) && !operation.events &&
                      !device_.needs_watching();
  if (defers && deferral_) return false;
  deferral_ = defers ? std::optional(IdleMeter()) : std::nullopt;
  return schedule != Schedule::kOnWait;
}

Handle Coordinator::submit(Collective collective, Schedule schedule) {
  std::shared_ptr<StreamEvents> events = streams_.make_events(collective.inputs, collective.outputs);
  bool wakes = false;
  Handle operation = with_pending([&](const PendingOperations& pending) {
    const RankSet& members = pending.members_for_submission(collective.set);
    Handle prepared = prepare(std::move(collective), members);
    prepared->events = std::move(events);
    enqueue(prepared);
    wakes = needs_waking(*prepared, schedule);
    return prepared;
  });
  if (!wakes) return operation;
  if (placement_.size == 1) {
    wait(*operation, {});
  } else {
    waiter_.doorbell().ring();
  }
  return operation;
}

Handle Coordinator::submit(Request request) {
  Handle operation = operation_for(std::move(request));
  const std::scoped_lock lock(mutex_);
  pending_.members_for_submission(operation->key.request->set);
  enqueue(operation);
  return operation;
}

void Coordinator::wait(Operation& operation, const Check& interrupt) {
  std::optional<Vigil> vigil;
  while (!operation.is_done()) {
    std::unique_lock lock(mutex_);
    if (driver_ == std::this_thread::get_id()) {
      fail(ErrorCode::kUnsupported, operation.key.label(),
           ": a signal handler cannot wait while the code that it interrupted is in a transfer. Set a flag "
           "there, and act on it in the training loop.");
    }
    const auto can_go_on = [&] { return operation.is_done() || driver_ == std::thread::id(); };
    if (!can_go_on()) {
      waiter_.doorbell().nudge();
      changed_.wait_for(lock, kCheckInterval, can_go_on);
    }
    if (!operation.is_done() && driver_ == std::thread::id()) {
      const Driver seat(*this, lock, &interrupt);
      drive_for(operation);
    }
    lock.unlock();
    if (operation.is_done()) return;
    if (!vigil) vigil.emplace(*this, operation);
    if (interrupt) interrupt();
    vigil->keep();
  }
}

void Coordinator::drive_for(const Operation& operation) try {
  const auto has_work = [this] { return this->has_work(); };
  std::optional<Clock::time_point> due;
  for (bool lingered = false; !operation.is_done();) {
    if (step() || (!lingered && waiter_.linger(has_work))) {
      // Others' news may never end, and the caller's interrupt must still be heard.
      lingered = false;
      if (operation.is_done()) return;
      if (!due) due = Clock::now() + kCheckInterval;
      if (Clock::now() < *due) continue;
    }
    lingered = true;
    const auto now = Clock::now();
    if (!due) due = now + kCheckInterval;
    if (now >= *due) return check_health();
    waiter_.doorbell().nap(has_work, std::min<Duration>(*due - now, transport_->sleep_limit(true)));
  }
} catch (...) {
  break_down();
}

void Coordinator::run_in_background() {
  for (Duration sleep = 0s; !closed_; waiter_.doorbell().await_summons(sleep)) {
    std::unique_lock lock(mutex_);
    sleep = std::clamp<Duration>(sleep, 5ms, kCheckInterval);
    background_checks_ = true;
    if (driver_ != std::thread::id()) continue;
    if (deferral_ && !deferral_->has_idled()) {
      sleep = IdleMeter::kWindow;
      continue;
    }
    {
      const Driver seat(*this, lock, nullptr);
      try {
        while (step()) continue;
        if (with_pending([this](const PendingOperations&) { return needs_watching(); })) check_health();
      } catch (...) {
        break_down();
      }
    }
    if (closed_) return;
    background_checks_ = needs_watching();
    sleep = std::min<Duration>(transport_->sleep_limit(pending_.open_count() > 0),
                               background_checks_ ? kCheckInterval : 1h);
  }
}

bool Coordinator::step() {
  if (closed_) return false;
  if (queued_) {
    with_pending([&](PendingOperations& pending) {
      queued_ = false;
      pending.take_queued(announcements_);
    });
    monitor_.send_notes();
    if (!announcements_.empty()) transport_->announce(announcements_);
  }
  if (!transport_->receive(batch_)) return false;
  if (monitor_.timeline().is_on()) monitor_.timeline().mark_cycle();
  for (const FusedDecisions& decisions : plan_fusion(batch_, options_.fusion_threshold)) {
    if (!closed_) run(decisions);
  }
  return true;
}

/// Null if this rank is no member. Only the driver changes the sets, so it may read them without the lock.
const SetContext* Coordinator::group_for(int set) {
  if (const auto known = groups_.find(set); known != groups_.end()) return &known->second;
  const RankSet* members = pending_.sets().find(set);
  if (members == nullptr || !members->contains(placement_.rank)) return nullptr;
  auto backend = members->size() == 1 ? ops::make_solo_backend() : transport_->make_backend(set, *members);
  return &groups_.emplace(set, SetContext{*members, placement_.rank, std::move(backend)}).first->second;
}

void Coordinator::run(const FusedDecisions& decisions) {
  const Decision& first = *decisions[0];
  const Request& request = *first.key.request;
  const SetContext* group = group_for(request.set);
  if (group == nullptr) return;
  if (!moves_tensors(request.kind)) device_.apply(first);
  if (request.kind == Kind::kLeave && first.value == placement_.rank) {
    return close(Error(ErrorCode::kNotRunning, "Horovod has been shut down on this rank."), std::nullopt);
  }
  const bool is_holder = request.kind != Kind::kLeave && !first.absent.contains(placement_.rank);
  const auto began = monitor_.is_timing() ? std::optional(Clock::now()) : std::nullopt;
  tasks_.clear();
  std::unique_lock lock(mutex_);
  for (const Decision* decision : decisions) {
    const Handle& operation = running_.emplace_back(is_holder ? pending_.find_open(decision->key) : nullptr);
    auto pending = Operation::State::kPending;
    const bool has_data =
        operation && operation->state.compare_exchange_strong(pending, Operation::State::kRunning);
    tasks_.push_back({decision, has_data ? operation.get() : nullptr});
    if (!began || !operation) continue;
    operation->began = *began;
    operation->last_rank = decision->last_rank();
  }
  lock.unlock();
  if (first.objection.empty() && moves_tensors(request.kind)) {
    checks_in_transfer_ = 0;
    device_.run(tasks_, *group);
    execute(tasks_, *group, ops::host_memory(), *group->backend);
  }
  monitor_.on_progress();
  if (began) monitor_.record(running_, *began, !first.objection.empty());
  lock.lock();
  for (const Handle& operation : running_) {
    if (!operation) continue;
    operation->value = first.value;
    operation->absent = first.absent.size();
    pending_.complete(*operation, first.objection.empty()
                                      ? std::nullopt
                                      : std::optional(Error(first.code, first.objection)));
  }
  running_.clear();
  pending_.apply(first);
  if (request.kind == Kind::kRemoveSet && first.objection.empty()) groups_.erase(request.target);
  changed_.notify_all();
}

void Coordinator::check_health() {
  if (closed_) return;
  transport_->check_peers();
  device_.check_health();
  monitor_.check();
  if (Clock::now() > give_up_at_.load()) {
    fail(ErrorCode::kNotRunning, "Horovod has been shut down on this rank, while another did not respond.");
  }
}

void Coordinator::check_in_transfer() {
  check_health();
  if (++checks_in_transfer_ >= kChecksBeforeInterrupt && interrupt_ != nullptr && *interrupt_)
    (*interrupt_)();
}

void Coordinator::break_down() {
  try {
    throw;
  } catch (const Error& error) {
    close(error, error.peer() >= 0 ? error.peer() : placement_.rank);
  } catch (const std::bad_alloc&) {
    close(Error(ErrorCode::kSystem, "the runtime ran out of memory."), placement_.rank);
  } catch (...) {
    close(Error(ErrorCode::kNotRunning, "Horovod has been shut down: a transfer was interrupted halfway."),
          placement_.rank);
    if (interrupt_ != nullptr) throw;
  }
}

void Coordinator::close(const Error& reason, std::optional<int> culprit) {
  if (closed_.exchange(true)) return;
  monitor_.close();
  transport_->close(culprit);
  device_.abort(reason);
  with_pending([&](PendingOperations& pending) { pending.close(reason); });
  changed_.notify_all();
}

void Coordinator::shutdown() {
  std::call_once(shut_down_, [&] {
    monitor_.timeline().stop(present());
    monitor_.timeline().flush();
    give_up_at_ = Clock::now() + kShutdownPatience;
    const Handle leave = operation_for({.kind = Kind::kLeave});
    const bool is_open = with_pending([&](const PendingOperations& pending) {
      if (!pending.closing_reason()) enqueue(leave);
      return !pending.closing_reason();
    });
    if (is_open) wait(*leave, {});
    waiter_.doorbell().summon();
    if (background_.joinable()) background_.join();
  });
}

}  // namespace hvd::core
