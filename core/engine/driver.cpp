#include "core/engine/driver.h"

#include "ops/cpu/solo_backend.h"

namespace hvd::core {
namespace {

/// An interrupt in the middle of a transfer ends the runtime, so it is allowed only in one that is stuck.
constexpr int kChecksBeforeInterrupt = 10;

/// `term` is one that Negotiator::leave has kept.
std::string final_weights_differ(int rank, const Term& term) {
  return cat("DistributedOptimizer: the ranks' weights differ at the end of the job, between rank ",
             term.value, " and rank ", rank, " (", term.subject,
             "). Unless one of them changed its model after training, the replicas have diverged: give every "
             "rank the same hyperparameters, and change weights on all ranks alike.");
}

}  // namespace

Driver::Driver(Transport& transport, PendingOperations& pending, DriverSeat& seat, Streams& streams,
               const Options& options)
    : transport_(transport),
      pending_(pending),
      seat_(seat),
      waiter_(transport.waiter()),
      rank_(transport.placement().rank),
      options_(options),
      device_(
          streams, transport, options, [this] { check_in_transfer(); }, [this] { check_health(); }),
      monitor_(transport, pending, device_.queue(), options),
      shutdown_(transport, pending, seat, device_, monitor_, options) {
  waiter_.set_check([this] { check_in_transfer(); });
}

void Driver::run_for(Operation& operation, const Check& interrupt, bool has_spun) try {
  interrupt_ = &interrupt;
  waiter_.set_in_background(false);
  const auto has_work = [this] { return this->has_work(); };
  std::optional<Clock::time_point> check_at;  // Set late, so that a quick call never reads the clock.
  while (!operation.is_done()) {
    const bool is_busy = step(&operation) || (!has_spun && waiter_.spin_briefly(has_work));
    if (operation.is_done()) return;
    has_spun = !is_busy;
    // The time counts while busy too: other sets' decisions may never end, and the caller can be interrupted.
    const auto now = Clock::now();
    if (!check_at) check_at = now + kCheckInterval;
    if (now >= *check_at) return check_health();
    if (is_busy) continue;
    waiter_.doorbell().sleep_as_driver(has_work,
                                       std::min<Duration>(*check_at - now, transport_.sleep_limit(true)));
  }
} catch (...) {
  shutdown_.close_after_exception(/*rethrows=*/true);
}

void Driver::run_until_idle() try {
  interrupt_ = nullptr;
  waiter_.set_in_background(true);
  while (step()) continue;
  if (needs_checks()) check_health();
} catch (...) {
  shutdown_.close_after_exception(/*rethrows=*/false);
}

bool Driver::step(Operation* awaited) {
  if (shutdown_.is_closed()) return false;
  // In this order, a note leaves before any announcement that was queued after it.
  pending_.take_announcements(announcements_);
  monitor_.send_notes();
  if (awaited != nullptr && run_on_fast_path(*awaited)) return true;
  if (!announcements_.empty()) transport_.announce(announcements_);
  if (!transport_.receive(batch_)) return false;
  if (monitor_.timeline().is_on()) monitor_.timeline().mark_cycle();
  for (const FusedDecisions& decisions : plan_fusion(batch_, options_.fusion_threshold)) {
    if (!shutdown_.is_closed()) run(decisions);
  }
  return true;
}

bool Driver::run_on_fast_path(Operation& operation) {
  const bool is_alone = announcements_.size() == 1 && pending_.open_count() == 1 &&
                        announcements_[0].key.request == operation.key.request;
  // The timeline and the report show which rank came last, and only the negotiator knows that.
  if (!is_alone || !FastPath::serves(operation) || monitor_.is_timing()) return false;
  ops::shm::Exchanger* exchanger = transport_.exchanger();
  if (exchanger == nullptr) return false;
  const Decision decision{.key = operation.key, .value = rank_};
  const SetContext* set = context_of(decision);
  if (set == nullptr || set->members != pending_.sets().everyone()) return false;
  if (!fast_path_.offer(exchanger->offer(), operation, *set)) return false;
  if (!exchanger->exchange([this] { return has_work(); })) return false;
  if (!fast_path_.compare(*exchanger, *set)) return false;
  transport_.receive_notes();
  if (!fast_path_.has_payloads()) {
    run({&decision});
    return true;
  }
  fast_path_.execute(operation, *set);
  monitor_.on_progress();
  pending_.finish(operation);
  return true;
}

/// Null if the decision does not concern this rank.
const SetContext* Driver::context_of(const Decision& decision) {
  const Request& request = *decision.key.request;
  if (request.kind == Kind::kAddGroup && !request.members.contains(rank_)) return nullptr;
  const bool is_send = request.kind == Kind::kSend;
  if (is_send && decision.value != rank_ && request.target != rank_) return nullptr;
  // Two ranks have one backend for their messages on all sets. Both compute its id, and no other pair of
  // either has the same sum.
  const int id = is_send ? -1 - static_cast<int>(decision.value) - request.target : request.set;
  if (const auto known = sets_.find(id); known != sets_.end()) return &known->second;
  const ProcessSet pair{is_send ? decision.pair() : RankSet()};
  const ProcessSet* set = is_send ? &pair : pending_.sets().find(id);
  if (set == nullptr || !set->members.contains(rank_)) return nullptr;
  auto backend =
      set->members.size() == 1 ? ops::make_solo_backend() : transport_.make_backend(id, set->members);
  return &sets_.emplace(id, SetContext{*set, id, rank_, std::move(backend)}).first->second;
}

void Driver::run(const FusedDecisions& decisions) {
  const Decision& first = *decisions[0];
  const Request& request = *first.key.request;
  const SetContext* set = context_of(first);
  if (set == nullptr) return;
  checks_in_transfer_ = 0;
  if (!moves_tensors(request.kind)) device_.apply(first);
  if (request.kind == Kind::kLeave && first.value == rank_) {
    for (const Term& term : request.terms) options_.warn(final_weights_differ(rank_, term));
    return shutdown_.close_after_leaving();
  }

  const auto began = monitor_.is_timing() ? std::optional(Clock::now()) : std::nullopt;
  start_operations(decisions, began);
  if (first.objection.empty() && moves_tensors(request.kind)) {
    device_.run(tasks_, *set);
    execute(tasks_, *set, ops::host_memory(), *set->backend);
  }
  monitor_.on_progress();
  if (began) monitor_.record(running_, *began, !first.objection.empty());
  pending_.finish(first, running_);
  running_.clear();
  if (request.kind == Kind::kRemoveSet && first.objection.empty()) sets_.erase(request.target);
  if (request.kind == Kind::kLeaveGroup) sets_.erase(request.set);
  seat_.notify_waiters();
}

/// Fills `running_` and `tasks_`, with one entry for each decision.
void Driver::start_operations(const FusedDecisions& decisions, std::optional<Clock::time_point> began) {
  const Decision& first = *decisions[0];
  // Another rank's departure has the same key as this rank's own.
  if (first.key.request->kind == Kind::kLeave || first.absent.contains(rank_)) {
    running_.resize(decisions.size());
  } else {
    pending_.find_open(decisions, running_);
  }
  tasks_.clear();
  for (size_t i = 0; i < decisions.size(); ++i) {
    Operation* operation = running_[i].get();
    // This races with Runtime::detach. If that wins, the operation's tensors may be gone.
    auto pending = Operation::State::kPending;
    const bool has_data =
        operation != nullptr && operation->state.compare_exchange_strong(pending, Operation::State::kRunning);
    tasks_.push_back({decisions[i], has_data ? operation : nullptr});
    if (!began || operation == nullptr) continue;
    operation->began = *began;
    operation->last_rank = decisions[i]->last_rank();
  }
}

void Driver::check_health() {
  if (shutdown_.is_closed()) return;
  transport_.check_peers();
  device_.check_health();
  monitor_.check();
  shutdown_.check_deadline();
}

void Driver::check_in_transfer() {
  check_health();
  const bool is_stuck = ++checks_in_transfer_ >= kChecksBeforeInterrupt;
  if (is_stuck && interrupt_ != nullptr && *interrupt_) (*interrupt_)();
}

}  // namespace hvd::core
