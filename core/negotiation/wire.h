#pragma once

#include <bit>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/types.h"

/// Numbers and texts as bytes. Ranks check at init that they run one version, so the format carries none.
namespace hvd::core::wire {

class Writer {
 public:
  explicit Writer(std::string& out) : out_(out) {}

  template <class T>
  void number(T value) {
    auto rest = static_cast<uint64_t>(value);
    for (; rest >= 0x80; rest >>= 7) out_.push_back(static_cast<char>(rest | 0x80));
    out_.push_back(static_cast<char>(rest));
  }

  /// The usual factor, 1, takes one byte.
  void factor(double value) { number(std::bit_cast<uint64_t>(value) ^ std::bit_cast<uint64_t>(1.0)); }

  void text(std::string_view value) {
    number(value.size());
    out_ += value;
  }

  template <class Range, class WriteItem>
  void list(const Range& items, const WriteItem& write_item) {
    number(items.size());
    for (const auto& item : items) write_item(item);
  }

  void ranks(const RankSet& set) {
    list(set.runs(), [&](RankSet::Run run) {
      number(run.first);
      number(run.end);
    });
  }

 private:
  std::string& out_;
};

/// Throws on anything that a Writer cannot have written.
class Reader {
 public:
  explicit Reader(std::string_view in) : in_(in) {}

  bool at_end() const { return in_.empty(); }

  static void require(bool condition) {
    if (!condition) fail(ErrorCode::kSystem, "received a damaged negotiation message");
  }

  template <class T = uint64_t>
  T number(T highest = std::numeric_limits<T>::max()) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      require(shift < 64 && !in_.empty());
      const auto byte = static_cast<uint8_t>(in_.front());
      in_.remove_prefix(1);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    require(value <= static_cast<uint64_t>(highest));
    return static_cast<T>(value);
  }

  double factor() { return std::bit_cast<double>(number() ^ std::bit_cast<uint64_t>(1.0)); }

  std::string_view text() {
    const std::string_view value = in_.substr(0, length());
    in_.remove_prefix(value.size());
    return value;
  }

  template <class ReadItem>
  auto list(const ReadItem& read_item) {
    std::vector<std::invoke_result_t<ReadItem>> items;
    for (size_t left = length(); left > 0; --left) items.push_back(read_item());
    return items;
  }

  RankSet ranks() {
    RankSet set;
    for (size_t left = length(); left > 0; --left) set.add(RankSet::Run{number<int>(), number<int>()});
    return set;
  }

 private:
  /// Every item takes a byte or more, so no valid length exceeds what is left.
  size_t length() {
    const auto count = number<size_t>();
    require(count <= in_.size());
    return count;
  }

  std::string_view in_;
};

}  // namespace hvd::core::wire
