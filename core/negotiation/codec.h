#pragma once

#include <span>
#include <string>
#include <unordered_map>

#include "core/negotiation/request.h"
#include "core/negotiation/wire.h"

namespace hvd::core {

/// Overwrites `description` with bytes that are equal exactly for equal serials and requests.
void describe(const Key& key, std::string& description);

/// Turns one sender's messages into bytes. A request that it has sent before travels as its number.
///
/// Each sender numbers its own requests, and each receiver mirrors that cache in a Decoder. So ranks never
/// have to agree on an eviction, but a Decoder must see all of its sender's messages, in order.
class Encoder {
 public:
  /// A cache that reaches `capacity` requests, or a fixed number of bytes, starts again empty.
  explicit Encoder(size_t capacity) : capacity_(capacity) {}

  /// The result is valid until the next call.
  std::string_view encode(std::span<const Announcement> announcements);
  std::string_view encode(std::span<const Decision> decisions);

 private:
  void write_key(wire::Writer& out, const Key& key);

  size_t capacity_;
  size_t cached_bytes_ = 0;
  std::unordered_map<std::string, size_t> numbers_;
  std::string description_;
  std::string message_;
};

class Decoder {
 public:
  std::vector<Announcement> decode_announcements(std::string_view message);
  Batch decode_decisions(std::string_view message);

 private:
  Key read_key(wire::Reader& in);

  std::vector<std::shared_ptr<const Request>> cache_;
};

}  // namespace hvd::core
