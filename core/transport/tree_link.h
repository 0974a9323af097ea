#pragma once

#include <functional>

#include "core/negotiation/tree_node.h"
#include "core/transport/note.h"
#include "ops/mpi/mailbox.h"

namespace hvd::core {

/// A TreeNode joined to its neighbours by MPI. Never blocks.
class TreeLink {
 public:
  TreeLink(const ops::mpi::Communicator& comm, TreePosition position, size_t cache_capacity);

  TreeNode& node() { return node_; }
  const TreeNode& node() const { return node_; }
  /// Called after each message to a rank, so that one on this host can be woken.
  void set_on_sent(std::function<void(int)> on_sent) { on_sent_ = std::move(on_sent); }
  void set_listener(NoteListener listener) { listener_ = std::move(listener); }

  /// Sends a note on its way, except back to `source`.
  void pass_on(const Note& note, int source);

  /// Reads what has come and sends what is due. Returns whether anything moved. Throws if the job has failed.
  bool pump();
  bool has_mail() { return mailbox_.has_mail(); }
  bool is_sending() const { return is_sending_; }

  /// Tells the neighbours, who tell theirs, that the job has failed because of `culprit`. The last call.
  void spread_failure(int culprit);
  /// A rank that has left may still lie between other ranks and the root, so it goes on passing their
  /// messages. This is one step of that. Returns true once all ranks have left.
  bool relay_until_all_have_left();

 private:
  void send(int peer, std::string_view text);

  ops::mpi::Communicator comm_;
  TreeNode node_;
  ops::mpi::Mailbox mailbox_;
  std::function<void(int)> on_sent_;
  NoteListener listener_;
  bool is_sending_ = false;
};

}  // namespace hvd::core
