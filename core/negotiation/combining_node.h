#pragma once

#include <deque>
#include <map>

#include "core/negotiation/tree_node.h"

namespace hvd::core {

/// One rank's part in a combining tree in front of a host's ring. Pure: messages in, messages and decisions
/// out.
///
/// The members of each process set form a tree. A node passes a collective up once its whole branch has
/// announced it, and the root writes one announcement for all into the ring. Every rank runs the negotiator
/// over the ring, so no rank depends on another that its collective does not need.
///
/// Anything else goes into the ring directly. If it may need what the trees hold, as a join or a timeout
/// does, it recalls them: from that place in the ring on, what they held is void, and each rank announces its
/// own requests directly. A set returns to its tree when the negotiator has none of its requests left.
class CombiningNode {
 public:
  /// As the peer of a message.
  static constexpr int kRing = -1;

  /// What follows from one message of the ring.
  struct Outcome {
    Batch batch;
    /// The ranks that this one must wake, if they have not read the message.
    RankSet concerned;
    /// If so, all ranks that are `is_in_tree` are concerned too.
    bool recalls = false;
  };

  CombiningNode(int rank, int size, size_t cache_capacity);

  void announce(Announcement announcement) { queue_.push_back(std::move(announcement)); }
  /// Takes the next message of the ring.
  Outcome read(int sender, std::string_view text);
  /// Takes a child's message, which never starts with a zero. First `read` what the ring holds by now.
  void deliver(int child, std::string_view text);
  /// The messages that the calls above have made due. They must reach each peer in order.
  std::vector<TreeNode::Message> take_messages();

  /// Whether announcements wait until this rank has read its own message in the ring.
  bool has_queued() const { return !queue_.empty(); }
  /// Whether a request of this rank is in a tree. If not, its children's messages can wait.
  bool is_in_tree() const;

 private:
  struct Held {
    int count = 0;
    std::vector<Announcement> variants;
  };

  struct Own {
    uint64_t number;
    Announcement announcement;
  };

  /// This rank's part of one set's tree, until the next recall.
  struct Branch {
    /// The tree leaves out ranks in join(). If this is one of them, the branch has a size of zero.
    TreePosition position;
    int size = 0;
    /// The children in a tree of all members, down which a decision wakes them.
    RankSet to_wake;
    std::unordered_map<Key, Own, Key::Hash> own;
    std::unordered_map<Key, Held, Key::Hash> held;
    std::vector<Announcement> upward;
  };

  bool uses_tree(const Request& request) const;
  Branch& branch_for(const Request& request);
  static void hold(Announcement announcement, Branch& branch);
  /// Returns false if the announcement must wait.
  bool route(Announcement& announcement, std::vector<TreeNode::Message>& messages);
  TreeNode::Message encode(int peer, uint64_t header, std::span<const Announcement> announcements);

  bool is_void(uint64_t header, int set) const;
  void recall(int set);
  void recall_all();
  void read_combined(std::vector<Announcement> announcements, Outcome& outcome);
  void read_direct(std::vector<Announcement> announcements, Outcome& outcome);

  int rank_;
  size_t cache_capacity_;
  Negotiator negotiator_;
  std::unordered_map<int, Encoder> encoders_;  // For the ring and for each parent.
  std::vector<Decoder> ring_decoders_;
  std::unordered_map<int, Decoder> child_decoders_;

  /// Places in the ring are counted in messages, from one. A message of a tree is headed by the place that
  /// its sender was to read next, and a direct one by zero.
  uint64_t next_place_ = 1;
  uint64_t all_recalled_at_ = 0;
  std::unordered_map<int, uint64_t> recalled_at_;  // For each set, if that was later.

  std::map<int, Branch> branches_;
  std::deque<Announcement> queue_;
  std::vector<Announcement> direct_;
  size_t unread_direct_ = 0;  // This rank's direct messages that it has not read in the ring yet.
  uint64_t own_count_ = 0;
};

}  // namespace hvd::core
