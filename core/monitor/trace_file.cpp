#include "core/monitor/trace_file.h"

#include <fcntl.h>

#include <algorithm>

namespace hvd::core {
namespace {

constexpr std::string_view kClosing = "\n]\n";
/// How many row names are remembered. Beyond that a row may be named twice in the file, which does no harm
/// and bounds the memory.
constexpr size_t kMostNamedRows = 1 << 16;

/// The length of the character at the start; 0 if it is not valid UTF-8.
size_t character_length(std::string_view text) {
  const auto byte = [&](size_t index) { return index < text.size() ? static_cast<uint8_t>(text[index]) : 0; };
  const int lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const int lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  const int highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  for (size_t index = 2; index < length; ++index) {
    if ((byte(index) & 0xc0) != 0x80) return 0;
  }
  return byte(1) >= lowest && byte(1) <= highest ? length : 0;
}

/// Formats with integers alone, since the application's locale may use a decimal comma.
std::string as_microseconds(Duration time) {
  const int64_t count = std::max<int64_t>(time.count(), 0);
  return cat(count / 1000, ".", cat(1000 + count % 1000).substr(1));
}

std::string row_name(const Span& span) {
  if (is_point_to_point(span.kind)) return span.name;  // Such as "send to rank 1 on process set 2".
  return cat(name_of(span.kind), span.name.empty() ? "" : ".", span.name,
             span.set == kGlobalSet ? "" : cat(" (process set ", span.set, ")"));
}

}  // namespace

std::string json_string(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string quoted = "\"";
  while (!text.empty()) {
    const auto first = static_cast<uint8_t>(text[0]);
    const size_t length = character_length(text);
    if (length == 0) {
      quoted += "\\ufffd";
    } else if (first < 0x20 || first == '"' || first == '\\') {
      quoted += cat("\\u00", kDigits.substr(first / 16, 1), kDigits.substr(first % 16, 1));
    } else {
      quoted += text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return quoted + "\"";
}

TraceFile::TraceFile(std::string path, int ranks, Duration origin)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)),
      origin_(origin) {
  if (!file_.is_open()) {
    fail(ErrorCode::kInvalidArgument, "cannot write the timeline to '", path_,
         "': ", std::generic_category().message(errno),
         ". Name a file in a folder that rank 0 can write to.");
  }
  unwritten_ =
      cat("[\n", R"({"name":"trace_start","ph":"M","pid":0,"args":{"start_time_since_epoch_in_micros":)",
          origin.count() / 1000, "}}");
  for (int rank = 0; rank < ranks; ++rank) {
    unwritten_ += cat(",\n", R"({"name":"process_name","ph":"M","pid":)", rank, R"(,"args":{"name":"rank )",
                      rank, "\"}}");
  }
  write();
}

std::string TraceFile::microseconds_at(Duration time) const { return as_microseconds(time - origin_); }

/// The fields that put an event on its tensor's row. Perfetto nests slices that overlap on one row, so
/// spans that are pending together, such as several sends to one rank, get further rows of the same name.
std::string TraceFile::place(int rank, const Span& span, Duration offset) {
  const std::string name = row_name(span);
  const size_t hash = std::hash<std::string>()(cat(rank, " ", name));
  if (row_ends_.size() == kMostNamedRows && !row_ends_.contains(hash)) row_ends_.clear();
  std::vector<Duration>& ends = row_ends_[hash];
  const auto vacant =
      std::ranges::find_if(ends, [&](Duration end) { return end <= span.submitted + offset; });
  const auto row = static_cast<size_t>(vacant - ends.begin());
  constexpr size_t kFirstId = size_t{1} << 30;
  std::string fields = cat(R"("pid":)", rank, R"(,"tid":)", kFirstId + ((hash >> 34) + row) % kFirstId);
  if (row == ends.size()) {
    ends.emplace_back();
    unwritten_ += cat(",\n", R"({"name":"thread_name","ph":"M",)", fields, R"(,"args":{"name":)",
                      json_string(name), "}}");
  }
  ends[row] = span.ended + offset;
  return fields;
}

void TraceFile::add(int rank, const Span& span, Duration offset) {
  const std::string row = place(rank, span, offset);
  const auto add_slice = [&](const std::string& name, Duration from, Duration to, const std::string& args) {
    from = std::max(from + offset, origin_);
    unwritten_ += cat(",\n", R"({"name":")", name, R"(","ph":"X",)", row, R"(,"ts":)", microseconds_at(from),
                      R"(,"dur":)", as_microseconds(to + offset - from), R"(,"args":{)", args, "}}");
  };
  const std::string kind = upper_case(name_of(span.kind));
  add_slice("NEGOTIATE_" + kind, span.submitted, span.began,
            span.has_failed      ? R"("failed":true)"
            : span.last_rank < 0 ? ""
                                 : cat(R"("last_rank":)", span.last_rank));
  if (span.has_failed || !moves_tensors(span.kind)) return;
  add_slice(kind, span.began, span.ended,
            cat(R"("bytes":)", span.bytes, R"(,"fusion_group":)", span.group, R"(,"tensors_in_group":)",
                span.group_tensors));
}

void TraceFile::add_cycle(Duration time) {
  unwritten_ += cat(",\n", R"({"name":"CYCLE_START","ph":"i","s":"g","pid":0,"tid":0,"ts":)",
                    microseconds_at(time), "}");
}

void TraceFile::write() {
  if (unwritten_.empty()) return;
  const std::string text = std::exchange(unwritten_, {}) += kClosing;
  const auto end = static_cast<off_t>(length_);
  for (size_t done = 0; done < text.size();) {
    const ssize_t count =
        pwrite(file_.get(), &text[done], text.size() - done, end + static_cast<off_t>(done));
    if (count < 0 && errno != EINTR) {
      const int cause = errno;
      if (length_ > 0 && ftruncate(file_.get(), end + std::ssize(kClosing)) == 0) {
        std::ignore = pwrite(file_.get(), kClosing.data(), kClosing.size(), end);
      }
      ops::fail_system(cat("write the timeline to '", path_, "'"), cause);
    }
    done += static_cast<size_t>(std::max<ssize_t>(count, 0));
  }
  length_ += text.size() - kClosing.size();
}

}  // namespace hvd::core
