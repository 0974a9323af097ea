#include "core/monitor/timeline.h"

namespace hvd::core {
namespace {

constexpr Duration kStopPatience = std::chrono::seconds(1);
/// How many round trips a rank makes at the start of a trace, to measure its clock against rank 0's.
constexpr int kClockRoundTrips = 4;

void write_span(wire::Writer& out, const Span& span) {
  out.number(span.kind);
  out.number(span.set);
  out.text(span.name);
  for (const Duration time : {span.submitted, span.began, span.ended}) out.number(time.count());
  out.number(span.last_rank + 1);
  out.number(span.bytes);
  out.number(span.group);
  out.number(span.group_tensors);
  out.number(span.has_failed);
}

Duration read_time(wire::Reader& in) { return Duration(in.number<int64_t>()); }

Span read_span(wire::Reader& in) {
  return {.kind = in.number(Kind::kLeave),
          .set = in.number<int>(),
          .name = std::string(in.text()),
          .submitted = read_time(in),
          .began = read_time(in),
          .ended = read_time(in),
          .last_rank = in.number<int>() - 1,
          .bytes = in.number<size_t>(),
          .group = in.number(),
          .group_tensors = in.number<size_t>(),
          .has_failed = in.number<bool>()};
}

}  // namespace

Timeline::Timeline(int rank, int size, Options options, PostNote post)
    : rank_(rank),
      size_(size),
      options_(std::move(options)),
      post_(std::move(post)),
      epoch_(std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch()) {}

void Timeline::start(const std::string& path, bool marks_cycles) {
  const std::scoped_lock lock(mutex_);
  if (rank_ == 0) {
    flush_locked();
    file_ = TraceFile(path, size_, since_epoch());
    marks_cycles_ = marks_cycles;
    offsets_.resize(size_);
    if (size_ > 1) tell(Note::kToAll, MessageType::kStart);
  }
  is_on_ = true;
}

void Timeline::stop(const RankSet& present) {
  std::unique_lock lock(mutex_);
  if (!file_) return;
  is_on_ = false;
  unfinished_ = present.without({0});
  if (!unfinished_.empty()) tell(Note::kToAll, MessageType::kStop);
  finished_.wait_for(lock, kStopPatience, [&] { return unfinished_.empty(); });
  flush_locked();
  file_.reset();
}

void Timeline::keep(Span span) {
  if (rank_ != 0)
    spans_.push_back(std::move(span));
  else if (file_)
    file_->add(0, span, {});
  has_unflushed_ = true;
}

void Timeline::record(std::span<const Handle> operations, Clock::time_point began, bool has_failed) {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  Span span{
      .began = since_epoch(began), .ended = since_epoch(now), .group = ++groups_, .has_failed = has_failed};
  for (const Handle& operation : operations) span.group_tensors += operation ? operation->inputs.size() : 0;
  for (const Handle& operation : operations) {
    if (!operation || operation->key.request->kind == Kind::kLeave) continue;
    const Request& request = *operation->key.request;
    span.kind = request.kind;
    span.set = request.set;
    span.submitted = since_epoch(operation->submitted.value_or(began));
    span.last_rank = operation->last_rank;
    for (size_t i = 0; i < operation->labels.size(); ++i) {
      span.name = operation->labels[i];
      span.bytes = operation->inputs.at(i).size_bytes();
      keep(span);
    }
    if (!operation->labels.empty()) continue;
    const bool is_numbered = request.name.empty() && moves_tensors(request.kind);
    span.name = is_numbered ? cat("noname.", operation->key.serial) : request.name;
    if (is_point_to_point(request.kind)) span.name = operation->key.label();
    span.bytes = operation->size_bytes();
    keep(span);
  }
  // A job of one rank has no background thread to flush later.
  if (size_ == 1 || now > last_flush_ + kFlushInterval) flush_locked();
}

void Timeline::mark_cycle() {
  const std::scoped_lock lock(mutex_);
  if (file_ && marks_cycles_) file_->add_cycle(since_epoch());
}

void Timeline::flush() {
  if (!has_unflushed()) return;
  const std::scoped_lock lock(mutex_);
  flush_locked();
}

void Timeline::flush_locked(MessageType type) {
  has_unflushed_ = false;
  last_flush_ = Clock::now();
  if (rank_ == 0) {
    try {
      if (file_) file_->write();
    } catch (const Error& error) {
      options_.warn(cat(error.what(), ". The trace ends here, and the job goes on."));
      file_.reset();
      is_on_ = false;
      tell(Note::kToAll, MessageType::kStop);
    }
    return;
  }
  std::string text;
  wire::Writer out(text);
  out.number(type);
  out.number(last_told_.has_value());
  if (last_told_) {
    out.number(last_told_->first.count());
    out.number(last_told_->second.count());
  }
  out.number(since_epoch().count());
  out.list(std::exchange(spans_, {}), [&](const Span& span) { write_span(out, span); });
  post_(0, std::move(text));
}

void Timeline::tell(int rank, MessageType type) const {
  std::string text;
  wire::Writer out(text);
  out.number(type);
  out.number(since_epoch().count());
  post_(rank, std::move(text));
}

void Timeline::take_spans(int rank, wire::Reader& in) {
  if (!file_) return;
  ClockOffset& offset = offsets_.at(rank);
  if (in.number<bool>()) {
    const Duration told = read_time(in);
    offset.note_delivery(told, read_time(in));
  }
  offset.note_receipt(read_time(in), since_epoch());
  for (const Span& span : in.list([&] { return read_span(in); })) file_->add(rank, span, offset.get());
  tell(rank, MessageType::kTime);
  flush_locked();
}

void Timeline::hear(const Note& note) {
  wire::Reader in(note.text);
  const MessageType type = in.number(MessageType::kLastSpans);
  const std::scoped_lock lock(mutex_);
  if (rank_ == 0) {
    take_spans(note.from, in);
    if (type == MessageType::kLastSpans) unfinished_ = unfinished_.without({note.from});
    finished_.notify_all();
    return;
  }
  last_told_.emplace(read_time(in), since_epoch());
  if (type != MessageType::kTime) is_on_ = type == MessageType::kStart;
  if (type == MessageType::kStart) round_trips_left_ = kClockRoundTrips;
  if (type == MessageType::kStop) {
    flush_locked(MessageType::kLastSpans);
  } else if (round_trips_left_ > 0) {
    --round_trips_left_;
    flush_locked();
  }
}

}  // namespace hvd::core
