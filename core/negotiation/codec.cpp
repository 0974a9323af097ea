#include "core/negotiation/codec.h"

namespace hvd::core {
namespace {

constexpr size_t kCacheBytes = size_t{256} << 10;

/// What precedes a request: how to treat the description that follows, or else the number of a cached one.
enum Tag : size_t { kUncached, kCache, kClearAndCache, kFirstNumber };

void write_request(wire::Writer& out, const Request& request) {
  out.number(request.kind);
  out.number(request.set);
  out.text(request.name);
  out.list(request.tensors, [&](const TensorSpec& tensor) {
    out.number(tensor.dtype);
    out.number(tensor.device);
    out.list(tensor.shape, [&](int64_t size) { out.number(size - kAnyRows); });
    out.list(tensor.strides, [&](int64_t stride) { out.number(stride); });
    out.list(tensor.counts, [&](int64_t count) { out.number(count); });
  });
  out.number(request.op);
  out.factor(request.prescale);
  out.factor(request.postscale);
  out.number(request.target - kAnySource);
  out.number(request.tag);
  out.ranks(request.members);
  out.list(request.order, [&](int rank) { out.number(rank); });
  out.list(request.terms, [&](const Term& term) {
    out.text(term.subject);
    out.text(term.value);
  });
  out.number(request.fusable);
  out.number(request.joinable);
  out.number(request.compression);
  out.number(request.flat);
  out.number(request.lacks_memory);
}

TensorSpec read_tensor(wire::Reader& in) {
  TensorSpec tensor{.dtype = in.number(DType::kComplex128),
                    .device = in.number(Device::kCuda),
                    .shape = in.list([&] { return in.number<int64_t>() + kAnyRows; }),
                    .strides = in.list([&] { return in.number<int64_t>(); }),
                    .counts = in.list([&] { return in.number<int64_t>(); })};
  wire::Reader::require(tensor.strides.empty() || tensor.strides.size() == tensor.shape.size());
  return tensor;
}

Request read_request(wire::Reader& in) {
  return {.kind = in.number(Kind::kWaiting),
          .set = in.number<int>(),
          .name = std::string(in.text()),
          .tensors = in.list([&] { return read_tensor(in); }),
          .op = in.number(ReduceOp::kBitXor),
          .prescale = in.factor(),
          .postscale = in.factor(),
          .target = in.number<int>() + kAnySource,
          .tag = in.number<int>(),
          .members = in.ranks(),
          .order = in.list([&] { return in.number<int>(); }),
          .terms = in.list([&] {
            return Term{std::string(in.text()), std::string(in.text())};
          }),
          .fusable = in.number<bool>(),
          .joinable = in.number<bool>(),
          .compression = in.number(Compression::kInt8),
          .flat = in.number<bool>(),
          .lacks_memory = in.number<bool>()};
}

}  // namespace

// A call for each byte would be a tenth of a small collective.
[[gnu::flatten]] void describe(const Key& key, std::string& description) {
  description.clear();
  wire::Writer out(description);
  out.number(key.serial);
  write_request(out, *key.request);
}

void Encoder::write_key(wire::Writer& out, const Key& key) {
  out.number(key.serial);
  description_.clear();
  wire::Writer description(description_);
  write_request(description, *key.request);
  if (const auto known = numbers_.find(description_); known != numbers_.end()) {
    out.number(kFirstNumber + known->second);
    return;
  }
  Tag tag = capacity_ == 0 || description_.size() > kCacheBytes / 2 ? kUncached : kCache;
  if (tag == kCache) {
    if (numbers_.size() == capacity_ || cached_bytes_ + description_.size() > kCacheBytes) {
      tag = kClearAndCache;
      numbers_.clear();
      cached_bytes_ = 0;
    }
    numbers_.emplace(description_, numbers_.size());
    cached_bytes_ += description_.size();
  }
  out.number(tag);
  message_ += description_;
}

Key Decoder::read_key(wire::Reader& in) {
  const uint64_t serial = in.number();
  const auto tag = in.number<size_t>();
  if (tag >= kFirstNumber) {
    wire::Reader::require(tag - kFirstNumber < cache_.size());
    return {cache_[tag - kFirstNumber], serial};
  }
  auto request = std::make_shared<const Request>(read_request(in));
  if (tag == kClearAndCache) cache_.clear();
  if (tag != kUncached) cache_.push_back(request);
  return {std::move(request), serial};
}

std::string_view Encoder::encode(std::span<const Announcement> announcements) {
  message_.clear();
  wire::Writer out(message_);
  out.list(announcements, [&](const Announcement& announcement) {
    write_key(out, announcement.key);
    out.ranks(announcement.ranks);
    if (announcement.ranks.size() > 1) out.number(announcement.last);
  });
  return message_;
}

std::vector<Announcement> Decoder::decode_announcements(std::string_view message) {
  wire::Reader in(message);
  auto announcements = in.list([&] {
    Announcement announcement{read_key(in), in.ranks()};
    wire::Reader::require(!announcement.ranks.empty());
    announcement.last = announcement.ranks.size() > 1 ? in.number<int>() : announcement.ranks.first();
    return announcement;
  });
  wire::Reader::require(in.at_end());
  return announcements;
}

std::string_view Encoder::encode(std::span<const Decision> decisions) {
  message_.clear();
  wire::Writer out(message_);
  out.list(decisions, [&](const Decision& decision) {
    write_key(out, decision.key);
    out.ranks(decision.absent);
    out.number(decision.same_layout);
    out.number(decision.value);
    out.number(decision.code);
    out.text(decision.objection);
  });
  return message_;
}

Batch Decoder::decode_decisions(std::string_view message) {
  wire::Reader in(message);
  Batch batch = in.list([&] {
    return Decision{.key = read_key(in),
                    .absent = in.ranks(),
                    .same_layout = in.number<bool>(),
                    .value = in.number<int64_t>(),
                    .code = in.number(ErrorCode::kOutOfMemory),
                    .objection = std::string(in.text())};
  });
  wire::Reader::require(in.at_end());
  return batch;
}

}  // namespace hvd::core
