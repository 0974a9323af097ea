#include "core/monitor/watchdog.h"

#include <bit>
#include <utility>

namespace hvd::core {
namespace {

using namespace std::chrono_literals;

enum class MessageType : uint8_t { kQuestion, kAnswer, kVerdict };

/// Ticks come every 50 ms, so a much longer gap means that this rank was stopped itself.
constexpr Duration kLongestTick = 500ms;
constexpr Duration kTimeForStacks = 1s;
constexpr Duration kTimeForVerdict = 500ms;
constexpr size_t kLongestStacks = 8 << 10;
constexpr size_t kMostStacks = 2;

/// The negotiator enforces a request's time limit, unless a rank has stopped. It gets this long to do so.
constexpr Duration kTimeForTimeout = 2s;
constexpr double kTenths = 10;

std::string indented(std::string_view text) {
  std::string lines;
  for (const std::string& line : split(text, '\n')) lines += cat("    ", line, "\n");
  return lines;
}

}  // namespace

Watchdog::Watchdog(int rank, Options options, Callbacks callbacks)
    : rank_(rank),
      options_(std::move(options)),
      callbacks_(std::move(callbacks)),
      turn_(100ms * std::bit_width(static_cast<unsigned>(rank))) {}

Duration Watchdog::advance(Clock::time_point now) {
  const Duration gap = now - std::exchange(last_tick_, now);
  const Duration counted = gap > kLongestTick ? kCheckInterval : gap;
  awake_ += counted;
  return counted;
}

std::optional<Error> Watchdog::review(const std::optional<Overdue>& overdue) {
  std::optional<Error> failure = review_failure(overdue);
  if (!failure) review_warning(overdue);
  return failure;
}

void Watchdog::review_warning(const std::optional<Overdue>& overdue) {
  std::optional<Inquiry>& inquiry = warning_inquiry_;
  if (!overdue || !is_past(overdue, options_.stall_warning) || is_past(overdue, limit_for(*overdue))) {
    inquiry.reset();
    return;
  }
  if (inquiry && !inquiry->is_about(*overdue)) inquiry.reset();
  if (!inquiry && awake_ >= next_warning_) inquiry = ask(*overdue, /*is_final=*/false);
  if (!inquiry || !is_complete(*inquiry)) return;
  next_warning_ = inquiry->asked_at + options_.stall_warning;
  const Finding finding = conclude(*inquiry, *overdue);
  inquiry.reset();
  options_.warn(finding.text);
}

/// A time limit replaces the stall limit, unless the user has set a shorter one.
Duration Watchdog::limit_for(const Overdue& overdue) const {
  const Duration stall = options_.stall_shutdown;
  if (overdue.time_limit == 0s) return stall;
  const Duration own = overdue.time_limit + kTimeForTimeout;
  static const Duration kDefault = Options().stall_shutdown;
  return stall == 0s || stall == kDefault ? own : std::min(own, stall);
}

std::optional<Error> Watchdog::review_failure(const std::optional<Overdue>& overdue) {
  std::optional<Inquiry>& inquiry = final_inquiry_;
  const Duration limit = overdue ? limit_for(*overdue) : 0s;
  if (!overdue || !is_past(overdue, std::max(limit - patience(/*is_final=*/true), limit / 4))) {
    inquiry.reset();
    return std::nullopt;
  }
  const bool is_due = is_past(overdue, limit);
  if (inquiry && !inquiry->is_about(*overdue)) inquiry.reset();
  // Ranks that answer do so at once. They are asked again at the limit, to say where they are by then.
  const bool is_stale = inquiry && inquiry->is_early && is_due && inquiry->silent.empty();
  if (is_stale || (!inquiry && awake_ >= next_final_)) {
    inquiry = ask(*overdue, /*is_final=*/true);
    inquiry->is_early = !is_due;
  }
  if (!inquiry || !is_due || !is_complete(*inquiry)) return std::nullopt;

  const Finding finding = conclude(*inquiry, *overdue);
  inquiry.reset();
  std::string verdict;
  wire::Writer out(verdict);
  out.number(MessageType::kVerdict);
  out.number(finding.culprit + 1);
  out.text(finding.text);
  callbacks_.post(Note::kToAll, std::move(verdict));
  return Error(ErrorCode::kStall, finding.text, finding.culprit);
}

bool Watchdog::is_past(const std::optional<Overdue>& overdue, Duration limit) const {
  return overdue && limit > 0s && overdue->waited >= limit + turn_;
}

bool Watchdog::is_complete(const Inquiry& inquiry) const {
  return inquiry.silent.empty() || awake_ >= inquiry.asked_at + patience(inquiry.is_final);
}

Duration Watchdog::patience(bool is_final) const {
  const Duration limit = is_final ? options_.stall_shutdown : options_.stall_warning;
  return std::clamp<Duration>(limit / 4, 500ms, 2s) + (is_final ? kTimeForStacks : 0s);
}

Watchdog::Inquiry Watchdog::ask(const Overdue& overdue, bool is_final) {
  const Key& key = overdue.key;
  std::string question;
  wire::Writer out(question);
  out.number(MessageType::kQuestion);
  out.number(++inquiries_);
  out.number(is_final);
  out.number(overdue.is_on_gpu);
  out.number(key.request->kind);
  out.number(key.request->set);
  out.text(key.request->name);
  out.number(key.serial);
  callbacks_.post(Note::kToAll, std::move(question));
  return {.number = inquiries_,
          .key = key,
          .is_on_gpu = overdue.is_on_gpu,
          .is_final = is_final,
          .asked_at = awake_,
          .silent = callbacks_.present().without({rank_})};
}

void Watchdog::answer(int asker, wire::Reader& in) {
  const uint64_t number = in.number();
  const bool is_final = in.number<bool>();
  const bool is_on_gpu = in.number<bool>();
  Request request{.kind = in.number(Kind::kLeave), .set = in.number<int>(), .name = std::string(in.text())};
  const Key key{std::make_shared<const Request>(std::move(request)), in.number()};
  const RequestStatus status =
      is_on_gpu ? RequestStatus{.has_submitted = !callbacks_.is_gpu_behind(key)} : callbacks_.status(key);

  if (is_final) {
    next_final_ = awake_ + patience(is_final) + kTimeForVerdict;
  } else {
    next_warning_ = awake_ + options_.stall_warning + turn_ + 2 * kCheckInterval;
  }
  if (asker < rank_) (is_final ? final_inquiry_ : warning_inquiry_).reset();

  const bool shows_stacks = is_final && !is_on_gpu && !status.has_submitted && status.waits_in.empty() &&
                            options_.application.stacks;
  std::string text;
  wire::Writer out(text);
  out.number(MessageType::kAnswer);
  out.number(number);
  out.number(status.has_submitted);
  out.text(status.waits_in);
  const std::string stacks = shows_stacks ? options_.application.stacks() : "";
  // Whole lines, so that no character is cut in two.
  out.text(stacks.size() <= kLongestStacks ? stacks
                                           : stacks.substr(0, stacks.rfind('\n', kLongestStacks) + 1));
  callbacks_.post(asker, std::move(text));
}

void Watchdog::hear(const Note& note) {
  wire::Reader in(note.text);
  const MessageType type = in.number(MessageType::kVerdict);
  if (type == MessageType::kQuestion) return answer(note.from, in);
  if (type == MessageType::kVerdict) {
    const int culprit = in.number<int>() - 1;
    throw Error(ErrorCode::kStall, std::string(in.text()), culprit);
  }
  const uint64_t number = in.number();
  std::optional<Inquiry>& inquiry =
      final_inquiry_ && final_inquiry_->number == number ? final_inquiry_ : warning_inquiry_;
  if (!inquiry || inquiry->number != number) return;
  inquiry->silent = inquiry->silent.without({note.from});
  Answer answer{{in.number<bool>(), std::string(in.text())}, std::string(in.text())};
  if (!answer.status.has_submitted) inquiry->latecomers[note.from] = std::move(answer);
}

Watchdog::Finding Watchdog::conclude(const Inquiry& inquiry, const Overdue& overdue) const {
  const RankSet silent = inquiry.silent.within(callbacks_.present());
  const RankSet hidden = callbacks_.hidden_among(silent);
  const RankSet stopped = silent.without(hidden);
  RankSet busy;
  RankSet awaited = stopped;
  std::map<std::string, RankSet> blocked;
  for (const auto& [rank, answer] : inquiry.latecomers) {
    if (!overdue.members.contains(rank)) continue;
    awaited.add(rank);
    (answer.status.waits_in.empty() ? busy : blocked[answer.status.waits_in]).add(rank);
  }
  if (overdue.is_on_gpu && callbacks_.is_gpu_behind(overdue.key)) {
    awaited.add(rank_);
    busy.add(rank_);
  }

  std::string text = cat("stalled: rank ", rank_, " has waited ", in_seconds(overdue.waited, kTenths), " in ",
                         overdue.key.label(), overdue.is_on_gpu ? " on its GPU" : "",
                         awaited.empty() ? "" : " for " + awaited.to_string(), ".\n");
  const auto list = [&](const RankSet& ranks, const auto&... state) {
    if (!ranks.empty()) text += cat("  ", ranks.to_string(), ": ", state..., "\n");
  };
  list(stopped, "does not answer; it is stopped, or cut off from the network");
  list(hidden, "cannot be reached past that");
  list(busy, overdue.is_on_gpu ? "has made this call, but its GPU is still busy with earlier work"
                               : "is running, but has not made this call");
  for (const auto& [label, ranks] : blocked) list(ranks, "waits in ", label);
  if (awaited.empty()) text += "  Every rank has made this call, but its data does not get through.\n";
  if (awaited.empty() && overdue.is_on_gpu) {
    text += "  Check the GPUs with nvidia-smi, and the network between them by a run with NCCL_DEBUG=INFO.\n";
  }
  size_t shown = 0;
  for (const auto& [rank, answer] : inquiry.latecomers) {
    if (!busy.contains(rank) || answer.stacks.empty() || ++shown > kMostStacks) continue;
    text += cat("  rank ", rank, " is at:\n", indented(answer.stacks));
  }

  const Duration limit = limit_for(overdue);
  const bool has_own_limit = limit != options_.stall_shutdown;
  if (inquiry.is_final && has_own_limit) {
    text += cat("Timed out after ", in_seconds(overdue.time_limit),
                ". If such a wait is normal, raise the timeout.");
  } else if (inquiry.is_final) {
    text +=
        "If such a wait is normal, raise --stall-check-shutdown-time-seconds "
        "(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS); 0 is never.";
  } else {
    text += limit == 0s ? "The job goes on waiting."
                        : cat("The job goes on waiting, and fails after ",
                              in_seconds(has_own_limit ? overdue.time_limit : limit, kTenths), " in all.");
  }
  const RankSet& suspects = !stopped.empty() ? stopped : !busy.empty() ? busy : awaited;
  return {std::move(text), suspects.empty() ? -1 : suspects.first()};
}

}  // namespace hvd::core
