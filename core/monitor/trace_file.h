#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "core/negotiation/request.h"
#include "ops/base/file.h"

namespace hvd::core {

/// What one rank saw of one tensor's way through a collective. Times count from the Unix epoch.
struct Span {
  Kind kind = Kind::kAllreduce;
  int set = kGlobalSet;
  std::string name;
  Duration submitted{};
  Duration began{};
  Duration ended{};
  /// The rank that submitted last, or -1.
  int last_rank = -1;
  size_t bytes = 0;
  /// Counts the transfers of this rank. Spans with one number were fused.
  uint64_t group = 0;
  size_t group_tensors = 0;
  bool has_failed = false;
};

/// A trace in Chrome's JSON format: a process for each rank, and in it a row for each tensor.
/// The file is whole JSON after every write.
class TraceFile {
 public:
  TraceFile(std::string path, int ranks, Duration origin);

  /// `offset` brings that rank's times onto rank 0's clock.
  void add(int rank, const Span& span, Duration offset);
  void add_cycle(Duration time);
  /// If it throws, the file keeps what it had.
  void write();

 private:
  std::string place(int rank, const Span& span, Duration offset);
  std::string microseconds_at(Duration time) const;

  std::string path_;
  ops::File file_;
  Duration origin_;
  size_t length_ = 0;  // Without the closing bracket.
  std::string unwritten_;
  /// By the hash of a rank and a name: when the last slice ends, on each row of that name.
  std::unordered_map<size_t, std::vector<Duration>> row_ends_;
};

/// `text` as a JSON string. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

}  // namespace hvd::core
