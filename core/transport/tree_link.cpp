#include "core/transport/tree_link.h"

#include <thread>

namespace hvd::core {
namespace {

using namespace std::chrono_literals;

/// Starts a message that says that the job has failed. Like Note::kMark, it cannot start a negotiation
/// message.
constexpr std::string_view kFailure{"\0F", 2};

}  // namespace

TreeLink::TreeLink(const ops::mpi::Communicator& comm, TreePosition position, size_t cache_capacity)
    : comm_(comm),
      node_(std::move(position), comm.size, cache_capacity),
      mailbox_(comm, node_.position().neighbours()) {}

void TreeLink::send(int peer, std::string_view text) {
  mailbox_.send(peer, text);
  is_sending_ = true;
  if (on_sent_) on_sent_(peer);
}

void TreeLink::pass_on(const Note& note, int source) {
  // Once all have left, a neighbour may have closed its mailbox.
  if (note.to == comm_.rank || node_.sets().present().empty()) return;
  const TreePosition& position = node_.position();
  for (const int peer : position.neighbours()) {
    if (note.to == Note::kToAll ? peer != source : peer == position.towards(note.to))
      send(peer, note.encode());
  }
}

bool TreeLink::pump() {
  bool moved = false;
  while (const auto mail = mailbox_.receive()) {
    if (mail->text.starts_with(kFailure)) {
      const int culprit = wire::Reader(std::string_view(mail->text).substr(kFailure.size())).number<int>();
      throw Error::shutdown(ErrorCode::kPeerLost,
                            cat("rank ", culprit, " has failed; its own output may say why."), culprit);
    }
    moved = true;
    if (!mail->text.starts_with(Note::kMark)) {
      node_.deliver(mail->sender, mail->text);
      continue;
    }
    const Note note = Note::decode(mail->text);
    pass_on(note, mail->sender);
    if (listener_ && note.is_for(comm_.rank)) listener_(note);
  }
  for (const TreeNode::Message& message : node_.take_messages()) {
    send(message.peer, message.text);
    moved = true;
  }
  is_sending_ = mailbox_.is_sending();
  return moved;
}

void TreeLink::spread_failure(int culprit) {
  std::string text(kFailure);
  wire::Writer(text).number(culprit);
  try {
    for (const int rank : node_.position().neighbours()) {
      if (rank != culprit) mailbox_.send(rank, text);
    }
    for (const auto end = Clock::now() + 100ms; mailbox_.is_sending() && Clock::now() < end;) {
      std::this_thread::sleep_for(100us);
    }
  } catch (const Error&) {
    // MPI itself has failed, so ending the job is left to the launcher.
  }
  mailbox_.close();
}

bool TreeLink::relay_until_all_have_left() {
  try {
    pump();
  } catch (const Error& error) {
    spread_failure(error.peer() >= 0 ? error.peer() : comm_.rank);
    throw;
  }
  for (Batch unused; node_.receive(unused);) continue;
  if (is_sending_ || node_.sets().departed_count() < static_cast<size_t>(comm_.size)) return false;
  mailbox_.close();
  comm_.library->free(comm_.handle);
  return true;
}

}  // namespace hvd::core
