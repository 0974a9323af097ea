#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "core/negotiation/codec.h"
#include "core/negotiation/negotiator.h"
#include "core/negotiation/tree.h"

namespace hvd::core {

/// One rank's part in negotiating over a tree. Pure: messages in, messages and decisions out.
///
/// A node holds a request back until its whole branch has announced it, and then sends one announcement up.
/// The root runs the negotiator, and each node passes its decisions on to the branches that they concern.
class TreeNode {
 public:
  struct Message {
    int peer = 0;
    std::string text;
  };

  TreeNode(TreePosition position, int size, size_t cache_capacity);

  void announce(std::span<const Announcement> announcements);
  /// Takes a message from the parent or from a child.
  void deliver(int peer, std::string_view text);
  /// The messages that the calls above have made due. They must reach each peer in order.
  std::vector<Message> take_messages();
  /// Takes the next batch of the job's order. It holds at least this rank's own decisions.
  bool receive(Batch& batch);

  bool has_decisions() const { return !decided_.empty(); }
  /// Whether ranks may be at work without this one: they have process sets, or send each other messages.
  bool may_serve_others() const { return sets_.all().size() > 1 || has_seen_messages_; }
  const TreePosition& position() const { return position_; }
  const ProcessSets& sets() const { return sets_; }

 private:
  /// Each direction of a link has its own cache.
  struct Link {
    Encoder encoder;
    Decoder decoder;
  };

  struct Held {
    RankSet seen;
    std::vector<Announcement> unsent;
  };

  void collect(Announcement announcement);
  void hold(Announcement announcement);
  bool is_complete(const Key& key, const Held& held) const;
  void release(Held& held);
  void release_all();
  void pass_down(Batch batch);

  TreePosition position_;
  RankSet branch_;
  ProcessSets sets_;
  std::optional<Negotiator> negotiator_;
  std::unordered_map<int, Link> links_;

  RankSet joined_;
  bool has_seen_messages_ = false;
  std::unordered_map<Key, Held, Key::Hash> held_;
  std::vector<Announcement> upward_;
  Batch fresh_;  // The root's decisions since the last messages.
  std::vector<Message> messages_;
  std::deque<Batch> decided_;
};

}  // namespace hvd::core
