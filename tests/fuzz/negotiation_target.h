#pragma once

#include <array>
#include <stdexcept>
#include <string>

#include "core/negotiation/fusion.h"
#include "core/negotiation/tree_node.h"
#include "core/transport/note.h"
#include "tests/support/random.h"
#include "tests/support/requests.h"

/// What both the seeded test and libFuzzer run. An input is a series of records: a byte that picks a link,
/// a byte with a length, and a message that arrives on that link.
namespace hvd::test::fuzz {

inline constexpr int kRanks = 4;

struct Link {
  int receiver;
  int sender;

  bool carries_decisions() const { return sender < receiver; }
};

/// Rank 0 is the root, with the children 1 and 2; rank 3 hangs below 1. A rank "sends" itself its own
/// requests.
inline constexpr auto kLinks = std::to_array<Link>({{0, 0}, {0, 1}, {0, 2}, {1, 1}, {1, 3}, {1, 0}});

inline void expect(bool condition, const char* promise) {
  if (!condition) throw std::logic_error(promise);
}

/// The two ranks that receive the messages. What they send is checked, and goes nowhere.
class Receivers {
 public:
  /// Throws core::Error if the message is refused.
  void deliver(size_t link, std::string_view message) {
    if (message.starts_with(core::Note::kMark)) return check_note(message);
    const auto [receiver, sender] = kLinks.at(link);
    core::TreeNode& node = nodes_.at(receiver);
    if (kLinks.at(link).carries_decisions()) {
      check_round_trip(mirrors_.at(link).decode_decisions(message), &core::Decoder::decode_decisions);
      node.deliver(sender, message);
    } else {
      const auto announcements = mirrors_.at(link).decode_announcements(message);
      check_round_trip(announcements, &core::Decoder::decode_announcements);
      sender == receiver ? node.announce(announcements) : node.deliver(sender, message);
    }
    node.take_messages();
    for (core::Batch batch; node.receive(batch);) check_decisions(batch, node.sets());
  }

  size_t decisions() const { return decisions_; }

 private:
  static void check_note(std::string_view message) {
    const std::string once = core::Note::decode(message).encode();
    expect(core::Note::decode(once).encode() == once, "a note survives a second trip");
  }

  /// Compares bytes, since a factor may be NaN.
  static void check_round_trip(const auto& entries, auto decode) try {
    const std::string once(core::Encoder(2).encode(entries));
    expect(core::Encoder(2).encode((core::Decoder().*decode)(once)) == once, "it survives a second trip");
  } catch (const core::Error&) {
    expect(false, "what was decoded can be sent on");
  }

  /// The coordinator and the transports use these ranks as indices.
  void check_decisions(const core::Batch& batch, const core::ProcessSets& sets) {
    const auto everyone = core::RankSet::range(0, kRanks);
    expect(sets.find(core::kGlobalSet) != nullptr, "the global set stays");
    for (const auto& [id, set] : sets.all())
      expect(!set.members.empty() && set.members.without(everyone).empty(), "a set holds ranks of the job");
    for (const core::Decision& decision : batch) {
      expect(decision.absent.without(everyone).empty(), "absent ranks are ranks of the job");
      expect(decision.last_rank() >= -1 && decision.last_rank() < kRanks, "the last rank is one of the job");
    }
    size_t planned = 0;
    for (const core::FusedDecisions& group : core::plan_fusion(batch, 64)) planned += group.size();
    expect(planned == batch.size(), "fusion runs each decision once");
    decisions_ += planned;
  }

  std::array<core::TreeNode, 2> nodes_{
      core::TreeNode({.rank = 0, .children = {{1, {1, 3}}, {2, {2}}}}, kRanks, 2),
      core::TreeNode({.rank = 1, .parent = 0, .children = {{3, {3}}}}, kRanks, 2)};
  std::array<core::Decoder, kLinks.size()> mirrors_;
  size_t decisions_ = 0;
};

struct Result {
  bool was_refused = false;
  size_t decisions = 0;
};

/// Throws, or trips a sanitizer, if a message does anything but take effect or be refused as damaged.
inline Result run(std::string_view input) {
  Receivers receivers;
  try {
    while (input.size() >= 2) {
      const std::string_view message = input.substr(2, static_cast<uint8_t>(input[1]));
      receivers.deliver(static_cast<uint8_t>(input[0]) % kLinks.size(), message);
      input.remove_prefix(2 + message.size());
    }
  } catch (const core::Error& error) {
    expect(std::string_view(error.what()).find("damaged") != std::string_view::npos, error.what());
    return {true, receivers.decisions()};
  }
  return {false, receivers.decisions()};
}

/// Writes inputs whose messages are well formed, but make no more sense than chance gives them.
class Babbler {
 public:
  explicit Babbler(int seed) : random_(seed) {}

  std::string input() {
    std::vector encoders(kLinks.size(), core::Encoder(2));
    const std::array requests{request(), request(), request()};
    std::string records;
    for (int left = 1 + random_.below(16); left > 0; --left) {
      const int link = random_.below(kLinks.size());
      const core::Key key = key_of(random_.below(4) == 0 ? request() : requests.at(random_.below(3)));
      const core::Decision decision{.key = key, .absent = ranks(), .value = number(kRanks)};
      const core::Announcement announcement{key, ranks(), number(kRanks)};
      const std::string message(random_.below(32) == 0 ? core::Note{.from = number(kRanks)}.encode()
                                : kLinks.at(link).carries_decisions()
                                    ? encoders[link].encode({&decision, 1})
                                    : encoders[link].encode({&announcement, 1}));
      records += std::string{static_cast<char>(link), static_cast<char>(message.size())} + message;
    }
    return records;
  }

 private:
  /// Mostly below `usual_end`.
  int number(int usual_end) {
    return random_.below(200) == 0 ? std::numeric_limits<int>::max() : random_.below(usual_end);
  }

  core::RankSet ranks() {
    const int first = random_.below(kRanks);
    return core::RankSet::range(first, std::max(first + 1, number(kRanks + 1)));
  }

  core::Request request() {
    core::Request request{.kind = static_cast<core::Kind>(random_.below(1 + int{kLastKind})),
                          .set = number(4) / 3,
                          .name = std::string(random_.below(2), 'a'),
                          .target = number(4) + core::kAnySource,
                          .members = ranks(),
                          .terms = std::vector<core::Term>(random_.below(2)),
                          .joinable = random_.below(2) == 0,
                          .flat = random_.below(2) == 0};
    if (request.kind == core::Kind::kAddGroup && request.members.size() <= kRanks) {
      request.order = request.members.to_vector();
    }
    const int tensors = is_point_to_point(request.kind) ? 1 : random_.below(3);
    request.tensors.resize(tensors, {.shape = core::Shape(random_.below(4), number(3)),
                                     .counts = core::Shape(random_.below(2) * 2 * kRanks, number(3))});
    return request;
  }

  static constexpr auto kLastKind = static_cast<uint8_t>(core::Kind::kWaiting);
  Random random_;
};

}  // namespace hvd::test::fuzz
