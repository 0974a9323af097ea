#include "core/monitor/watchdog.h"

#include <bit>
#include <cmath>
#include <utility>

namespace hvd::core {
namespace {

using namespace std::chrono_literals;

enum class MessageType : uint8_t { kQuestion, kAnswer, kVerdict };

/// Ticks come every 50 ms, so a much longer gap means that this rank was stopped itself.
constexpr Duration kLongestTick = 500ms;
constexpr Duration kTimeForStacks = 1s;
constexpr Duration kTimeForVerdict = 5s;
constexpr size_t kLongestStacks = 8 << 10;
constexpr size_t kMostStacks = 2;

std::string in_seconds(Duration time) {
  return cat(std::round(std::chrono::duration<double>(time).count() * 10) / 10, " s");
}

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
  const auto is_past = [&](Duration limit) {
    return overdue && limit > 0s && overdue->waited >= limit + turn_;
  };
  const bool is_final = is_past(options_.stall_shutdown);
  const Duration limit = is_final ? options_.stall_shutdown : options_.stall_warning;
  if (inquiry_ && !(overdue && is_past(limit) && inquiry_->key == overdue->key)) inquiry_.reset();
  if (!overdue || !is_past(limit)) return std::nullopt;
  if (!inquiry_) {
    if (awake_ < (is_final ? next_final_ : next_warning_)) return std::nullopt;
    inquiry_ = Inquiry{.number = ++inquiries_,
                       .key = overdue->key,
                       .is_final = is_final,
                       .asked_at = awake_,
                       .silent = callbacks_.present().without({rank_})};
    ask(*inquiry_);
  }

  const Duration patience =
      std::clamp<Duration>(limit / 4, 500ms, 2s) + (inquiry_->is_final ? kTimeForStacks : 0s);
  if (!inquiry_->silent.empty() && awake_ < inquiry_->asked_at + patience) return std::nullopt;
  const Inquiry inquiry = std::move(*inquiry_);
  inquiry_.reset();
  const Finding finding = conclude(inquiry, *overdue);
  if (!inquiry.is_final) {
    next_warning_ = inquiry.asked_at + options_.stall_warning;
    options_.warn(finding.text);
    return std::nullopt;
  }
  std::string verdict;
  wire::Writer out(verdict);
  out.number(MessageType::kVerdict);
  out.number(finding.culprit + 1);
  out.text(finding.text);
  callbacks_.post(Note::kToAll, std::move(verdict));
  return Error(ErrorCode::kStall, finding.text, finding.culprit);
}

void Watchdog::ask(const Inquiry& inquiry) const {
  std::string question;
  wire::Writer out(question);
  out.number(MessageType::kQuestion);
  out.number(inquiry.number);
  out.number(inquiry.is_final);
  out.number(inquiry.key.request->kind);
  out.number(inquiry.key.request->set);
  out.text(inquiry.key.request->name);
  out.number(inquiry.key.serial);
  callbacks_.post(Note::kToAll, std::move(question));
}

void Watchdog::answer(int asker, wire::Reader& in) {
  const uint64_t number = in.number();
  const bool is_final = in.number<bool>();
  Request request{.kind = in.number(Kind::kLeave), .set = in.number<int>(), .name = std::string(in.text())};
  const RequestStatus status =
      callbacks_.status({std::make_shared<const Request>(std::move(request)), in.number()});

  next_warning_ = awake_ + options_.stall_warning + turn_ + 2 * kCheckInterval;
  if (is_final) next_final_ = awake_ + kTimeForVerdict;
  if (inquiry_ && asker < rank_ && (is_final || !inquiry_->is_final)) inquiry_.reset();

  const bool shows_stacks =
      is_final && !status.has_submitted && status.waits_in.empty() && options_.application.stacks;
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
  if (!inquiry_ || in.number() != inquiry_->number) return;
  inquiry_->silent = inquiry_->silent.without({note.from});
  Answer answer{{in.number<bool>(), std::string(in.text())}, std::string(in.text())};
  if (!answer.status.has_submitted) inquiry_->latecomers[note.from] = std::move(answer);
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

  std::string text = cat("stalled: rank ", rank_, " has waited ", in_seconds(overdue.waited), " in ",
                         overdue.key.label(), awaited.empty() ? "" : " for " + awaited.to_string(), ".\n");
  const auto list = [&](const RankSet& ranks, const auto&... state) {
    if (!ranks.empty()) text += cat("  ", ranks.to_string(), ": ", state..., "\n");
  };
  list(stopped, "does not answer; it is stopped, or cut off from the network");
  list(hidden, "cannot be reached past that");
  list(busy, "is running, but has not made this call");
  for (const auto& [label, ranks] : blocked) list(ranks, "waits in ", label);
  if (awaited.empty()) text += "  Every rank has made this call, but its data does not get through.\n";
  size_t shown = 0;
  for (const auto& [rank, answer] : inquiry.latecomers) {
    if (!busy.contains(rank) || answer.stacks.empty() || ++shown > kMostStacks) continue;
    text += cat("  rank ", rank, " is at:\n", indented(answer.stacks));
  }

  if (inquiry.is_final) {
    text +=
        "If such a wait is normal, raise --stall-check-shutdown-time-seconds "
        "(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS); 0 is never.";
  } else {
    text += options_.stall_shutdown == 0s ? "The job goes on waiting."
                                          : cat("The job goes on waiting, and fails after ",
                                                in_seconds(options_.stall_shutdown), " in all.");
  }
  const RankSet& suspects = !stopped.empty() ? stopped : !busy.empty() ? busy : awaited;
  return {std::move(text), suspects.empty() ? -1 : suspects.first()};
}

}  // namespace hvd::core
