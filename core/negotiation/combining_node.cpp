#include "core/negotiation/combining_node.h"

#include <algorithm>
#include <utility>

namespace hvd::core {
namespace {

constexpr uint64_t kDirectHeader = 0;

/// The other kinds, apart from messages, change the sets or depend on what every rank has announced.
constexpr bool is_combinable(Kind kind) { return kind <= Kind::kAgreement && !is_point_to_point(kind); }

}  // namespace

CombiningNode::CombiningNode(int rank, int size, size_t cache_capacity)
    : rank_(rank), cache_capacity_(cache_capacity), negotiator_(size), ring_decoders_(size) {}

bool CombiningNode::is_in_tree() const {
  return std::ranges::any_of(branches_, [](const auto& entry) { return !entry.second.own.empty(); });
}

/// Only a recall can change the answer, so all members that have read the last one agree on it. A pair has no
/// tree: its collectives keep their order with its sends, and there is next to nothing to save.
bool CombiningNode::uses_tree(const Request& request) const {
  if (!is_combinable(request.kind)) return false;
  if (branches_.contains(request.set)) return true;
  const ProcessSets& sets = negotiator_.sets();
  return sets.can_complete(request) && sets.members_of(request)->size() > 2 &&
         !negotiator_.has_undecided_on(request.set);
}

CombiningNode::Branch& CombiningNode::branch_for(const Request& request) {
  const auto [entry, is_new] = branches_.try_emplace(request.set);
  Branch& branch = entry->second;
  if (!is_new) return branch;
  const ProcessSets& sets = negotiator_.sets();
  const RankSet& members = *sets.members_of(request);
  for (const auto& child : position_in_tree({&members, 1}, rank_).children) branch.to_wake.add(child.rank);
  const RankSet active = sets.follows_join(request) ? members.without(negotiator_.joined()) : members;
  if (!active.contains(rank_)) return branch;
  branch.position = position_in_tree({&active, 1}, rank_);
  branch.size = 1;
  for (const auto& child : branch.position.children) branch.size += child.branch.size();
  return branch;
}

void CombiningNode::hold(Announcement announcement, Branch& branch) {
  const auto entry = branch.held.try_emplace(announcement.key).first;
  Held& held = entry->second;
  const int last = announcement.last;
  held.count += announcement.ranks.size();
  merge(std::move(announcement), held.variants);
  if (held.count < branch.size) return;
  for (Announcement& variant : held.variants) {
    variant.last = variant.ranks.contains(last) ? last : variant.ranks.first();
    branch.upward.push_back(std::move(variant));
  }
  branch.held.erase(entry);
}

bool CombiningNode::route(Announcement& announcement, std::vector<TreeNode::Message>& messages) {
  const Request& request = *announcement.key.request;
  const bool has_unread = !direct_.empty() || unread_direct_ > 0;
  // A join, a departure and the like must follow all that their rank has announced, and so must a barrier.
  const auto would_be_overtaken = [&](const auto& entry) {
    const bool follows_it =
        request.kind == Kind::kBarrier ? entry.first != request.set : request.kind > Kind::kAgreement;
    return follows_it && !entry.second.own.empty();
  };
  if (std::ranges::any_of(branches_, would_be_overtaken)) {
    if (!has_unread) messages.push_back(encode(kRing, kDirectHeader, {}));
    return false;
  }
  if (!uses_tree(request) || branch_for(request).size == 0) {
    direct_.push_back(std::move(announcement));
    return true;
  }
  if (has_unread) return false;
  Branch& branch = branch_for(request);
  branch.own.emplace(announcement.key, Own{own_count_++, announcement});
  hold(std::move(announcement), branch);
  return true;
}

TreeNode::Message CombiningNode::encode(int peer, uint64_t header,
                                        std::span<const Announcement> announcements) {
  if (header == kDirectHeader) ++unread_direct_;
  TreeNode::Message message{.peer = peer};
  wire::Writer out(message.text);
  out.number(header);
  out.text(encoders_.try_emplace(peer, cache_capacity_).first->second.encode(announcements));
  return message;
}

std::vector<TreeNode::Message> CombiningNode::take_messages() {
  std::vector<TreeNode::Message> messages;
  while (!queue_.empty() && route(queue_.front(), messages)) queue_.pop_front();
  for (auto& [set, branch] : branches_) {
    if (branch.upward.empty()) continue;
    const int parent = branch.position.parent;
    messages.push_back(encode(parent < 0 ? kRing : parent, next_place_, branch.upward));
    branch.upward.clear();
  }
  if (!direct_.empty()) messages.push_back(encode(kRing, kDirectHeader, direct_));
  direct_.clear();
  return messages;
}

/// Whether the set's tree was recalled at a place that the sender of this header had not read.
bool CombiningNode::is_void(uint64_t header, int set) const {
  const auto recalled = recalled_at_.find(set);
  return header <= (recalled == recalled_at_.end() ? all_recalled_at_ : recalled->second);
}

void CombiningNode::deliver(int child, std::string_view text) {
  wire::Reader in(text);
  const uint64_t header = in.number(next_place_);
  for (Announcement& announcement : child_decoders_[child].decode_announcements(in.text())) {
    const Request& request = *announcement.key.request;
    if (is_void(header, request.set)) continue;
    wire::Reader::require(uses_tree(request));
    Branch& branch = branch_for(request);
    hold(std::move(announcement), branch);
  }
}

void CombiningNode::recall(int set) {
  recalled_at_[set] = next_place_;
  const auto branch = branches_.extract(set);
  if (branch.empty()) return;
  std::vector<Own> own;
  for (auto& [key, entry] : branch.mapped().own) own.push_back(std::move(entry));
  std::ranges::sort(own, {}, &Own::number);
  for (Own& entry : own) direct_.push_back(std::move(entry.announcement));
}

void CombiningNode::recall_all() {
  while (!branches_.empty()) recall(branches_.begin()->first);
  recalled_at_.clear();
  all_recalled_at_ = next_place_;
}

CombiningNode::Outcome CombiningNode::read(int sender, std::string_view text) {
  wire::Reader in(text);
  const uint64_t header = in.number(next_place_);
  std::vector<Announcement> announcements = ring_decoders_.at(sender).decode_announcements(in.text());
  Outcome outcome;
  if (header == kDirectHeader) {
    if (sender == rank_) --unread_direct_;
    read_direct(std::move(announcements), outcome);
  } else if (!is_void(header, announcements.at(0).key.request->set)) {
    read_combined(std::move(announcements), outcome);
  }
  ++next_place_;
  return outcome;
}

/// Every member waits for these decisions, so each can be trusted to wake its children.
void CombiningNode::read_combined(std::vector<Announcement> announcements, Outcome& outcome) {
  const Request& request = *announcements[0].key.request;
  wire::Reader::require(uses_tree(request));
  const RankSet& members = *negotiator_.sets().members_of(request);
  if (members.contains(rank_)) {
    Branch& branch = branch_for(request);
    outcome.concerned = branch.to_wake;
    for (const Announcement& announcement : announcements) branch.own.erase(announcement.key);
  }
  // The root may have had to stop reading before its own message, at one that was still being written.
  outcome.concerned.add(members.first());
  for (Announcement& announcement : announcements)
    negotiator_.receive(std::move(announcement), outcome.batch);
}

void CombiningNode::read_direct(std::vector<Announcement> announcements, Outcome& outcome) {
  const auto needs_all = [](const Announcement& a) { return a.key.request->kind > Kind::kAgreement; };
  if (announcements.empty() || std::ranges::any_of(announcements, needs_all)) {
    outcome.recalls = true;
    recall_all();
  }
  for (Announcement& announcement : announcements) {
    if (const Request& request = *announcement.key.request; is_combinable(request.kind)) {
      outcome.recalls = outcome.recalls || uses_tree(request);
      recall(request.set);
    }
    negotiator_.receive(std::move(announcement), outcome.batch);
  }
  const ProcessSets& sets = negotiator_.sets();
  for (const Decision& decision : outcome.batch) {
    const Request& request = *decision.key.request;
    if (request.kind == Kind::kSend) outcome.concerned.add(decision.pair());
    if (is_point_to_point(request.kind)) continue;
    const RankSet* members = sets.members_of(request);  // Null if this batch has removed the set.
    outcome.concerned.add(members != nullptr ? *members : sets.everyone());
  }
}

}  // namespace hvd::core
